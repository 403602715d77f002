/** Going back and forth in a list that the hub gives a page at a time. */

import { h } from "../lib/dom.js";
import { button } from "./controls.js";

/** @param {() => unknown} load */
export function pages(load) {
  /** @type {string[]} */
  let cursors = [];
  /** @param {string[]} next */
  function turnTo(next) {
    cursors = next;
    return load();
  }
  return {
    cursor: () => cursors.at(-1),
    restart: () => turnTo([]),
    /** @param {string | null | undefined} following The next page's cursor. */
    buttons: (following) =>
      h(
        "div.actions",
        {},
        cursors.length > 0 && button("Previous page", () => turnTo(cursors.slice(0, -1))),
        following && button("Next page", () => turnTo([...cursors, following])),
      ),
  };
}
