/** Calls that wait for a person. */

import { api } from "../../lib/api.js";
import { fill, h, painter } from "../../lib/dom.js";
import { moment, visible } from "../../lib/format.js";
import { hub, onLook } from "../../lib/hub.js";
import { badge, empty, facts, page, prose, section, table } from "../../ui/blocks.js";
import { textBlock } from "../../ui/code.js";
import { button, toast } from "../../ui/controls.js";
import { stateBadge } from "../../ui/verdicts.js";

/** @typedef {Schema<"Approval">} Approval */

export const waitingCalls = () => hub.approvals.filter(({ status }) => status === "waiting");

const nameOf = (/** @type {Approval} */ { server, name }) => visible(`${server}__${name}`);

/** @type {OpenView} */
export function approvalsView(signal) {
  const [waiting, none, decided] = [h("div.stack"), h("div.stack"), h("div.stack")];
  /** @type {Map<string, HTMLElement>} New ones go last, so that none slides under a click that was meant for another. */
  const cards = new Map();
  const paintDecided = painter(decided, (/** @type {Approval[]} */ all) => all.length > 0 && decidedTable(all));
  const advice =
    'A call waits here when a rule in `policy` says `"action": "ask"`, and its client cannot ask or an administrator must.';
  onLook(signal, () => {
    const now = new Map(waitingCalls().map((approval) => [approval.id, approval]));
    for (const [id, element] of cards) if (!now.has(id) && cards.delete(id)) element.remove();
    for (const [id, approval] of now) if (!cards.has(id)) cards.set(id, waiting.appendChild(card(approval)));
    none.hidden = cards.size > 0;
    paintDecided(hub.approvals.filter(({ id }) => !now.has(id)));
  });
  fill(none, empty("approvals", "Nothing is waiting", advice));
  return {
    element: page("Approvals", "An approval covers exactly these arguments, once.", null, waiting, none, decided),
  };
}

/** @param {Approval} approval */
function card(approval) {
  const { id, method, principal, client, project, reason, needsAdmin, askedAt, expiresAt } = approval;
  const comment = h("input", {
    placeholder: "A comment for the caller (optional)",
    "aria-label": "Comment",
    maxlength: 1000,
  });
  /** @param {boolean} approve */
  async function decide(approve) {
    await api("post", "/api/approvals/{id}", { path: { id }, body: { approve, comment: comment.value || null } });
    toast(`${nameOf(approval)} is ${approve ? "approved" : "denied"}.`);
    comment.closest("main")?.focus();
    hub.refresh();
  }
  return h(
    "article.card.stack",
    { "aria-label": nameOf(approval) },
    h(
      "header",
      {},
      h("h2.mono", {}, nameOf(approval)),
      badge(method),
      needsAdmin && badge("needs an administrator", "warn"),
    ),
    prose(reason),
    facts({
      From: principal,
      Client: client && visible(client),
      Project: project,
      Asked: moment(askedAt),
      Expires: moment(expiresAt),
    }),
    textBlock(approval.arguments),
    h(
      "div.actions.decision",
      {},
      comment,
      button("Deny", () => decide(false)),
      button("Approve", () => decide(true), { kind: "primary" }),
    ),
  );
}

/** @param {Approval[]} all */
function decidedTable(all) {
  return section(
    "Decided, and waiting for the caller to come back",
    table(all, {
      Call: (approval) => h("span.mono", {}, nameOf(approval)),
      From: ({ principal }) => principal,
      Decision: ({ status }) => stateBadge(status),
      By: ({ decidedBy }) => decidedBy,
      Until: ({ expiresAt }) => moment(expiresAt),
    }),
  );
}
