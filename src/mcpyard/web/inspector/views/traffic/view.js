/** What every client sends, as it happens. */

import { addressOf, go } from "../../lib/address.js";
import { api, stream } from "../../lib/api.js";
import { fill, h } from "../../lib/dom.js";
import { clock, count, duration, number, visible } from "../../lib/format.js";
import { hub } from "../../lib/hub.js";
import { gathered, repeat, turns } from "../../lib/live.js";
import { dot, empty, failure, split } from "../../ui/blocks.js";
import { button, choice, matcher, searchBox } from "../../ui/controls.js";
import { list, row } from "../../ui/list.js";
import { toneOf } from "../../ui/verdicts.js";
import { exchangeDetail } from "./detail.js";

/** @typedef {Schema<"TrafficSummary">} Summary */

const MAX_KEPT = 10_000;
const RETRY_SECONDS = 2;
const DRAW_MS = 100;
const CALLS = ["tools/call", "resources/read", "prompts/get"];
const FAULTS = ["error", "failed", "refused"];

const isCall = (/** @type {Summary} */ { method = "" }) => CALLS.includes(method ?? "");
const isChore = (/** @type {Summary} */ { client, method }) =>
  client?.startsWith("mcpyard-inspector") && /(list|listen|complete)$/.test(method ?? "");

/** @type {Record<string, [string, (summary: Summary) => unknown]>} */
const SORTS = {
  usual: ["All messages", (summary) => !isChore(summary)],
  calls: ["Calls only", isCall],
  faults: ["Errors only", ({ verdict }) => FAULTS.includes(verdict)],
  everything: ["With this page's lists", () => true],
};

/** It outlives the view, so that coming back finds it as it was. */
const filter = { words: "", server: "", sort: "usual" };

/** @param {Summary} summary */
function drawSummary({ name, method, kind, client, principal, verdict, error, ms, began }) {
  const about = [verdict !== "ok" && verdict, error ?? (name && method), client ?? principal]
    .filter(Boolean)
    .join(" · ");
  const title = h("span.mono", {}, visible(name ?? method ?? kind));
  return row(dot(toneOf(verdict)), title, visible(about), ms == null ? "…" : duration(ms), clock(began));
}

/** @param {Summary} s */
const wordsOf = (s) =>
  [s.name, s.method, s.server, s.client, s.principal, s.bundle, s.verdict, s.error].join(" ").toLowerCase();

/** @type {OpenView} */
export function trafficView(signal) {
  /** @type {Map<number, {summary: Summary, words: string}>} Oldest first. */
  const kept = new Map();
  /** @type {Schema<"TrafficPage"> | undefined} */
  let latest;
  let [chosen, shown, pausedAt, missed, isCutOff] = ["", "", Infinity, 0, false];
  const nextTurn = turns(signal);
  const exchanges = list({
    label: "Exchanges",
    keyOf: (/** @type {Summary} */ summary) => String(summary.id),
    draw: drawSummary,
    open: (summary) => go("traffic", String(summary.id)),
  });
  const tally = h("p.tally");
  const pause = button("Pause", () => {
    pausedAt = pausedAt === Infinity ? Math.max(0, ...kept.keys()) : Infinity;
    fill(pause, pausedAt === Infinity ? "Pause" : "Resume");
    update();
  });
  const clear = button("Clear", () => api("delete", "/api/traffic").then(() => void reload()));
  const frame = split(
    "Traffic",
    [pause, clear],
    filters(() => update()),
    exchanges.element,
    tally,
  );
  frame.element.toggleAttribute("data-wide");

  function update() {
    if (!latest) return;
    const [matches, admits] = [matcher(filter.words), SORTS[filter.sort]?.[1]];
    const all = [...kept.values()].reverse();
    const found = all
      .filter(({ summary, words }) => summary.id <= pausedAt && admits?.(summary) && matches(words))
      .map(({ summary }) => summary)
      .filter(({ server }) => !filter.server || server === filter.server);
    exchanges.show(
      found,
      all.some(({ summary }) => !isChore(summary)) ? "Nothing matches." : noTraffic(latest.capturing),
    );
    const lost = missed > 0 && ` · ${number(missed)} passed too fast to show`;
    const state = isCutOff ? "not connected" : pausedAt === Infinity ? "live" : "paused";
    fill(tally, `${number(found.length)} of ${count(kept.size, "exchange")} · ${state}`, lost);
    showChosen(all.find(({ summary }) => [String(summary.id), summary.exchangeId].includes(chosen))?.summary);
  }

  /** @param {Summary | undefined} summary */
  function showChosen(summary) {
    const id = String(summary?.id ?? chosen);
    exchanges.select(id);
    if (shown === `#${id}`) return;
    shown = `#${id}`;
    const advice = "See both its legs, client to hub and hub to server, and what the hub changed.";
    const turn = nextTurn();
    const gone = empty(
      "traffic",
      "This exchange is no longer kept",
      "The hub keeps only the latest, and only in memory.",
    );
    const content = summary ? exchangeDetail(id, turn) : chosen ? gone : empty("traffic", "Pick an exchange", advice);
    frame.show(content, chosen ? addressOf("traffic") : null);
    if (!summary && chosen) shown = "";
  }

  const updateSoon = gathered(DRAW_MS, update);

  /** @param {AbortSignal} signal */
  async function follow(signal) {
    let isFirst = true;
    for await (latest of stream("get", "/api/traffic/live", { signal })) {
      if (isFirst) kept.clear();
      isCutOff = false;
      for (const summary of latest.exchanges) kept.set(summary.id, { summary, words: wordsOf(summary) });
      for (const id of kept.keys()) if (kept.size <= MAX_KEPT || !kept.delete(id)) break;
      missed = (isFirst ? 0 : missed) + (latest.missed ?? 0);
      (isFirst ? update : updateSoon)();
      isFirst = false;
    }
  }

  exchanges.show([], h("p.loading", {}, "Loading…"));
  // What is on the screen stays if the hub goes away: it may be what explains why.
  const reload = repeat(signal, RETRY_SECONDS, follow, (error) => {
    isCutOff = true;
    if (latest) update();
    else exchanges.show([], failure(error, reload));
  });
  return {
    element: frame.element,
    select([id = ""]) {
      chosen = id;
      update();
    },
  };
}

/** @param {() => void} onChange */
function filters(onChange) {
  const set = (/** @type {keyof typeof filter} */ key) => (/** @type {string} */ value) => {
    filter[key] = value;
    onChange();
  };
  const servers = Object.fromEntries([["", "All servers"], ...hub.servers.map(({ server }) => [server, server])]);
  const sorts = Object.fromEntries(Object.entries(SORTS).map(([key, [title]]) => [key, title]));
  if (!Object.hasOwn(servers, filter.server)) filter.server = "";
  return h(
    "div.filters",
    {},
    searchBox("Filter by name, client or error", set("words"), filter.words),
    choice("Kind", sorts, set("sort"), filter.sort),
    choice("Server", servers, set("server"), filter.server),
  );
}

/** @param {boolean} isCapturing */
function noTraffic(isCapturing) {
  if (!isCapturing)
    return empty("traffic", "Capture is off", 'Remove `"capture": false` from `monitor` in the configuration.');
  const advice = `What any client sends to \`${new URL("mcp", location.href)}\` appears here.`;
  return empty("traffic", "No traffic yet", advice, h("a", { href: addressOf("try") }, "Try a tool"));
}
