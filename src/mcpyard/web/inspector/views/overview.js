/** Calls, errors and latency, for the hub, a server or a tool. */

import { addressOf } from "../lib/address.js";
import { api } from "../lib/api.js";
import { fill, h, painter } from "../lib/dom.js";
import { duration, number, visible } from "../lib/format.js";
import { repeat } from "../lib/live.js";
import { empty, facts, failure, page, section, table } from "../ui/blocks.js";
import { chart, sparkline } from "../ui/chart.js";
import { segments } from "../ui/controls.js";

/** @typedef {Schema<"FiguresOf">} FiguresOf */

const REFRESH_SECONDS = 5;
const MAX_TOOLS = 50;
const SPANS = { 300: "5 min", 900: "15 min", 3600: "1 hour", 86400: "1 day" };

/** @type {OpenView} */
export function overviewView(signal) {
  /** @type {{seconds: number, server?: string, name?: string}} */
  const query = { seconds: 900 };
  const charts = {
    calls: chart("Calls", "bars", number),
    errors: chart("Errors", "bars", number),
    latency: chart("Latency", "lines", duration),
  };
  const [scope, fault, totals, tables] = [h("div.stack"), h("div.stack"), h("div.totals"), h("div.stack.wide")];
  const plots = h(
    "div.charts",
    { hidden: true },
    Object.values(charts).map(({ element }) => element),
  );
  const paintTables = painter(tables, (/** @type {Schema<"TrafficStatistics">} */ figures) => breakdown(figures));

  /** @param {AbortSignal} signal */
  async function load(signal) {
    const figures = await api("get", "/api/traffic/statistics", { query, signal });
    const { total, points } = figures;
    const times = points.map(({ at }) => at);
    const of = (/** @type {keyof Schema<"Figures">} */ key) => points.map((point) => point[key]);
    charts.calls.show(times, [{ title: "calls", tone: "good", values: of("calls") }]);
    charts.errors.show(times, [{ title: "errors", tone: "bad", values: of("errors") }]);
    charts.latency.show(times, [
      { title: "95th percentile", tone: "warn", values: of("p95Ms") },
      { title: "median", tone: "busy", values: of("p50Ms") },
    ]);
    plots.hidden = totals.hidden = !total.calls;
    fill(fault);
    fill(
      totals,
      facts({
        Calls: number(total.calls),
        Errors: [number(total.errors), h("small", {}, share(total))],
        "Median latency": duration(total.p50Ms),
        "95th percentile": duration(total.p95Ms),
      }),
    );
    if (!tables.querySelector(":focus-visible")) paintTables(figures);
  }

  const reload = repeat(signal, REFRESH_SECONDS, load, (error) => fill(fault, failure(error, reload)));
  const spans = segments("How far back", /** @type {Record<string, string>} */ (SPANS), "900", (seconds) => {
    query.seconds = Number(seconds);
    reload();
  });
  const about = "Tool calls, prompts and resource reads, from all clients.";
  return {
    element: page("Overview", about, spans.element, scope, fault, totals, plots, tables),
    select([server, name]) {
      Object.assign(query, { server, name });
      const link = (/** @type {string} */ text, /** @type {string[]} */ ...parts) => [
        h("a", { href: addressOf("overview", ...parts) }, text),
        "/",
      ];
      fill(
        scope,
        server &&
          h(
            "div.tags",
            {},
            link("All servers"),
            name && link(server, server),
            h("strong", {}, visible(name ?? server)),
          ),
      );
      if (tables.contains(document.activeElement)) scope.closest("main")?.focus();
      reload();
    },
  };
}

/** @param {Schema<"Figures">} figures */
const share = ({ calls, errors }) => (errors ? ` ${((100 * errors) / calls).toFixed(1)}%` : "");

/** @param {Schema<"TrafficStatistics">} figures */
function breakdown({ total, points, servers, tools }) {
  if (!total.calls) {
    return empty(
      "overview",
      "No calls in this time",
      "The charts fill as clients use the hub.",
      h("a", { href: addressOf("try") }, "Try a tool"),
    );
  }
  /** @type {Record<string, (row: FiguresOf) => Child>} */
  const numbers = {
    "#Calls": (row) => number(row.calls),
    "#Errors": (row) => h("span.toned", { "data-tone": row.errors ? "bad" : "plain" }, number(row.errors)),
    "#Median": (row) => duration(row.p50Ms),
    "#95th": (row) => duration(row.p95Ms),
    "#Slowest": (row) => duration(row.maxMs),
  };
  /** @param {FiguresOf} row */
  function overTime(row) {
    const own = new Map(row.points?.map((point) => [point.at, point]));
    return sparkline([
      { title: "calls", tone: "good", values: points.map(({ at }) => own.get(at)?.calls) },
      { title: "errors", tone: "bad", values: points.map(({ at }) => own.get(at)?.errors) },
    ]);
  }
  /** @param {FiguresOf} row */
  function volume({ calls, errors }) {
    const part = (/** @type {Tone} */ tone, /** @type {number} */ n) =>
      n > 0 && h("span", { "data-tone": tone, "--share": n / (tools[0]?.calls ?? 1) });
    return h("div.shares", {}, part("good", calls - errors), part("bad", errors));
  }
  /** @param {FiguresOf} row */
  const serverLink = ({ server }) =>
    server ? h("a", { href: addressOf("overview", server) }, server) : h("span.muted", {}, "None reached");
  /** @param {FiguresOf} row */
  const toolLink = ({ server, name, method }) =>
    server && name
      ? h("a.mono", { href: addressOf("overview", server, name) }, visible(name))
      : h("span.mono", {}, visible(name || method || ""));
  return [
    section("By server", table(servers, { Server: serverLink, "Over time": overTime, ...numbers })),
    section(
      tools.length > MAX_TOOLS ? `By tool: the busiest ${MAX_TOOLS}` : "By tool",
      table(tools.slice(0, MAX_TOOLS), { Tool: toolLink, Server: ({ server }) => server, Volume: volume, ...numbers }),
    ),
  ];
}
