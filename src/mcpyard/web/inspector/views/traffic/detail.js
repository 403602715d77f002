/** One exchange: how it went, what the hub changed, and sending it again. */

import { form, objectInput, submitButton } from "../../forms/editor.js";
import { api } from "../../lib/api.js";
import { fill, h } from "../../lib/dom.js";
import { duration, moment, size, visible } from "../../lib/format.js";
import { pretty } from "../../lib/json.js";
import { repeat } from "../../lib/live.js";
import { badge, facts, failure, heading, notice, section, withCode } from "../../ui/blocks.js";
import { button, copy } from "../../ui/controls.js";
import { stateBadge } from "../../ui/verdicts.js";
import { commandFor } from "../try/requests.js";
import { runner } from "../try/runner.js";
import { timeline } from "./timeline.js";

/** @typedef {Schema<"TrafficDetail">} Detail */

const RUNNING_SECONDS = 1;

/** It is fetched again for as long as it runs. @param {string} id @param {AbortSignal} signal */
export function exchangeDetail(id, signal) {
  const [top, again, changes] = [
    h("div.stack.wide", {}, h("p.loading", {}, "Loading…")),
    h("div.stack"),
    h("div.stack"),
  ];
  const messages = timeline();
  const ended = new AbortController();
  let drawn = "";

  /** @param {AbortSignal} signal */
  async function load(signal) {
    const detail = await api("get", "/api/traffic/{id}", { path: { id }, signal });
    messages.show(detail);
    if (drawn !== detail.summary.verdict) fill(top, summary(detail, again));
    drawn = detail.summary.verdict;
    const items = detail.changes.map((text) => h("li", {}, withCode(text)));
    fill(changes, items.length > 0 && section("What the hub changed or decided", h("ul.changes", {}, items)));
    if (drawn !== "running") ended.abort();
  }

  const reload = repeat(AbortSignal.any([signal, ended.signal]), RUNNING_SECONDS, load, (error) => {
    drawn = "";
    fill(top, failure(error, reload));
  });
  return [top, again, changes, messages.element];
}

/** @param {Detail} detail @param {HTMLElement} again */
function summary(detail, again) {
  const { params, serverMs, serverRevision, target } = detail;
  const { name, method, kind, verdict, error, client, revision, principal, server, bundle, ms, began } = detail.summary;
  const request = method && params && kind === "request" ? { method, params, bundle } : undefined;
  const actions = request && [
    button("Copy as command", () => copy(commandFor(request)), { kind: "quiet", icon: "terminal" }),
    button("Edit and resend", () => fill(again, resending(request)).querySelector("textarea")?.focus(), {
      icon: "restart",
    }),
  ];
  const party = (/** @type {string} */ who, /** @type {unknown} */ below) => [
    visible(who),
    h("div.help", {}, below ? `MCP ${below}` : ""),
  ];
  return [
    heading(h("span.mono", {}, visible(name ?? method ?? kind)), [stateBadge(verdict), name && badge(method)], actions),
    error && notice("bad", error),
    facts({
      Client: party(client ?? "Unnamed", revision),
      As: principal,
      Bundle: bundle,
      Server: server && party(target && target !== name ? `${server} · ${target}` : server, serverRevision),
      Began: moment(began),
      Size: size(detail.summary.size ?? 0),
    }),
    ms != null && timing(ms, serverMs),
  ];
}

/** @param {number} ms @param {number | null} serverMs */
function timing(ms, serverMs) {
  const parts = [
    { tone: "warn", title: "in the hub", ms: Math.max(0, ms - (serverMs ?? 0)) },
    ...(serverMs == null ? [] : [{ tone: "busy", title: "waiting for the server", ms: serverMs }]),
  ];
  const bar = parts.map((part) => h("span", { "data-tone": part.tone, "--share": part.ms / (ms || 1) }));
  const legend = parts.map((part) => h("span", { "data-tone": part.tone }, `${duration(part.ms)} ${part.title}`));
  return h(
    "div.stack.timing",
    {},
    h("div.shares", {}, bar),
    h("div.legend", {}, h("strong", {}, duration(ms)), legend),
  );
}

/** @param {import("../try/requests.js").McpRequest} request */
function resending(request) {
  const [input, outcome] = [objectInput("Parameters", request.params), runner()];
  const isMasked = pretty(request.params).includes("***");
  const content = form(
    () => outcome.run({ ...request, params: input.read() }),
    h("h3", {}, `Send ${request.method} again, as yourself`),
    isMasked && notice("warn", "A secret was masked as `***`. Put the real value in its place."),
    input.element,
    h("div.actions", {}, submitButton("Send")),
  );
  return h("div.card.stack", {}, content, outcome.element);
}
