/** Text and JSON of any size, shown as they are. */

import { asText, h } from "../lib/dom.js";
import { number, visible } from "../lib/format.js";
import { pretty } from "../lib/json.js";
import { button, copyButton, download } from "./controls.js";

const MAX_SHOWN = 100_000;
const MAX_COLOURED = 30_000;
const TOKEN = /("(?:[^"\\]|\\.)*":?|-?\d[\d.e+-]*|true|false|null)/;

/** @param {string} text @param {(shown: string) => Child} draw */
function block(text, draw) {
  const left = text.length - MAX_SHOWN;
  const save = () => button("Download all", () => download(text, "content.txt"), { kind: "quiet", icon: "download" });
  return h(
    "div.code",
    {},
    h("pre", {}, draw(visible(text.slice(0, MAX_SHOWN)))),
    copyButton(() => text),
    left > 0 && h("footer", {}, `${number(left)} more characters are not shown.`, save()),
  );
}

/** @param {Json} text */
export const textBlock = (text) => block(asText(text), (shown) => shown);

/** @param {Json} value */
export const jsonBlock = (value) => block(pretty(value), coloured);

/** @param {string} json */
function coloured(json) {
  if (json.length > MAX_COLOURED) return json;
  return json.split(TOKEN).map((part, n) => (n % 2 ? h(`span.${kindOf(part)}`, {}, part) : part));
}

/** @param {string} token */
const kindOf = (token) => (token.endsWith(":") ? "key" : token.startsWith('"') ? "string" : "literal");
