/** Tools, prompts, resource templates and instructions that have changed. */

import { api } from "../../lib/api.js";
import { h } from "../../lib/dom.js";
import { moment, visible } from "../../lib/format.js";
import { hub, onLook } from "../../lib/hub.js";
import { empty, fold, loader, page, section } from "../../ui/blocks.js";
import { button, toast } from "../../ui/controls.js";
import { stateBadge } from "../../ui/verdicts.js";

/** @typedef {Schema<"DefinitionChange">} Change */

/** @type {Record<string, Tone>} */
const MARKS = { "+": "good", "-": "bad", "@": "plain" };

/** @type {OpenView} */
export function definitionsView(signal) {
  const body = h("div.stack.wide");
  const load = loader(body, async () => {
    const past = (await api("get", "/api/changes", { query: { all: true }, signal })).filter(
      (c) => c.status !== "withheld",
    );
    if (!past.length && !hub.withheld.length) {
      return empty(
        "definitions",
        "Nothing has changed",
        'With `"pin": true` on a server, a changed definition is withheld until you accept it here.',
      );
    }
    return [
      hub.withheld.length > 0 && section("Withheld from clients", hub.withheld.map(withheld)),
      past.length > 0 &&
        section(
          "Earlier changes",
          h(
            "div",
            {},
            past.map((change) => fold(h("span.tags", {}, title(change)), () => diff(change))),
          ),
        ),
    ];
  });
  const idsNow = () => hub.withheld.map(({ id }) => id).join();
  let ids = idsNow();
  onLook(signal, () => {
    if (ids !== idsNow()) load();
    ids = idsNow();
  });
  return {
    element: page(
      "Definitions",
      "What servers changed in their tools, prompts, templates and instructions.",
      null,
      body,
    ),
  };
}

/** @param {Change} change */
function title({ server, kind, tool, status, seenAt }) {
  return [
    h("strong.mono", {}, visible(kind === "instructions" ? server : `${server}__${tool}`)),
    h("span.muted", {}, kind),
    stateBadge(status),
    h("time.muted", {}, moment(seenAt)),
  ];
}

/** Never cut short, since what is accepted must be what was shown. @param {Change} change */
function diff(change) {
  const lines = change.diff.split("\n").map((line) => h("div", { "data-tone": MARKS[line[0] ?? ""] }, visible(line)));
  return h("div.code.diff", {}, h("pre", {}, lines));
}

/** @param {Change} change */
function withheld(change) {
  async function accept() {
    await api("post", "/api/changes/{id}/accept", { path: { id: change.id } });
    toast("Clients are offered the new definition.");
    hub.refresh();
  }
  const action = button("Accept", accept, { kind: "primary", about: `Accept ${change.tool}` });
  return h("article.card.stack", {}, h("header", {}, title(change), h("div.actions", {}, action)), diff(change));
}
