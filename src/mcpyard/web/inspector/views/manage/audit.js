/** The audit log. */

import { api } from "../../lib/api.js";
import { h } from "../../lib/dom.js";
import { duration, moment, visible } from "../../lib/format.js";
import { gathered } from "../../lib/live.js";
import { empty, facts, loader, page, prose, section, table } from "../../ui/blocks.js";
import { jsonBlock } from "../../ui/code.js";
import { button, choice, searchBox } from "../../ui/controls.js";
import { dialog } from "../../ui/dialog.js";
import { pages } from "../../ui/pages.js";
import { stateBadge } from "../../ui/verdicts.js";

/** @typedef {Schema<"Record">} AuditRecord */

const PAGE = 50;
const TYPING_MS = 250;

/** @type {Record<NonNullable<Schema<"AuditQuery">["kind"]>, string>} */
const KINDS = {
  tool: "Tool calls",
  resource: "Resource reads",
  prompt: "Prompts",
  request: "Other requests",
  access: "Refused at the door",
  approval: "Approvals",
  definition: "Changed definitions",
  admin: "Admin changes",
  gap: "Gaps in the log",
};
const OUTCOMES = {
  "": "Any outcome",
  ok: "OK",
  error: "Tool errors",
  failed: "Failed",
  refused: "Refused",
  cancelled: "Cancelled",
};

/** @type {OpenView} */
export function auditView(signal) {
  /** @type {Schema<"AuditQuery">} */
  const wanted = {};
  const body = h("div.stack");
  const paging = pages(() => load());
  const load = loader(body, async () => {
    const query = { ...wanted, limit: PAGE, cursor: paging.cursor() ? Number(paging.cursor()) : null };
    const { records, nextCursor } = await api("get", "/api/audit", { query, signal });
    if (records.length) return [recordTable(records), paging.buttons(nextCursor?.toString())];
    if (Object.values(wanted).some(Boolean))
      return empty("search", "Nothing matches", "The search looks at names, reasons and arguments.");
    return empty("audit", "The log is empty", "Each call, refusal, approval and admin change gets a record.");
  });
  const find = gathered(TYPING_MS, paging.restart);
  const set = (/** @type {keyof typeof wanted} */ key) => (/** @type {string} */ value) => {
    Object.assign(wanted, { [key]: value });
    find();
  };
  const filters = h(
    "div.actions.toolbar",
    {},
    searchBox("Search the log", set("text")),
    searchBox("Who", set("principal")),
    choice("Kind", { "": "Any kind", ...KINDS }, set("kind")),
    choice("Outcome", OUTCOMES, set("outcome")),
  );
  const about = "Who did what, with secrets masked. `mcpyard audit` follows and exports it.";
  return { element: page("Audit log", about, button("Refresh", paging.restart, { icon: "restart" }), filters, body) };
}

/** @param {AuditRecord[]} records */
function recordTable(records) {
  return table(records, {
    Time: ({ time }) => h("time", {}, moment(time)),
    Who: ({ principal }) => principal ?? h("span.muted", {}, "Unknown"),
    Kind: ({ kind }) => kind,
    What: ({ name, reason }) => [
      h("span.mono", {}, visible(name)),
      h("p.help", {}, visible(reason?.slice(0, 160) ?? "")),
    ],
    Outcome: ({ outcome }) => stateBadge(outcome),
    "#Took": ({ durationMs }) => durationMs > 0 && duration(durationMs),
    "": (record) => button("Details", () => details(record), { kind: "quiet", about: `Details of ${record.name}` }),
  });
}

/** @param {AuditRecord} record */
function details({ name, time, id, round, principal, client, server, outcome, reason, details, arguments: given }) {
  dialog(visible(name), [
    facts({
      Outcome: stateBadge(outcome),
      Time: moment(time),
      Who: principal,
      Client: client && visible(client),
      Server: server,
      Id: id,
      Round: round > 1 && round,
    }),
    prose(reason),
    given != null && section("Arguments", jsonBlock(given)),
    Object.keys(details).length > 0 && section("Details", jsonBlock(details)),
  ]);
}
