/** Values over time, as bars or lines. The pointer or the arrow keys read them off. */

import { fill, h, svg } from "../lib/dom.js";
import { moment } from "../lib/format.js";

/** @typedef {{title: string, tone: Tone, values: (number | null | undefined)[]}} Series */

const HEIGHT = 100;

/** The next round number whose half is whole too. @param {number} most */
function ceiling(most) {
  const unit = 10 ** Math.floor(Math.log10(most));
  return Math.max(2, ([1, 2, 4, 6, 8, 10].find((n) => n * unit >= most) ?? 10) * unit);
}

/** @param {Series} series @param {number} top */
function bars({ tone, values }, top) {
  const bar = (/** @type {number} */ value, /** @type {number} */ n) =>
    `M${n + 0.12} ${HEIGHT}v${-Math.max(2, (value / top) * HEIGHT)}h0.76V${HEIGHT}z`;
  return svg("path", { class: "bars", "data-tone": tone, d: values.map((v, n) => (v ? bar(v, n) : "")).join("") });
}

/** A step without a value is a gap, and a lone value a dot. @param {Series} series @param {number} top */
function line({ tone, values }, top) {
  const point = (/** @type {number} */ value, /** @type {number} */ n) =>
    `${values[n - 1] == null ? "M" : "L"}${n + 0.5} ${HEIGHT - (value / top) * HEIGHT}h0`;
  const d = values.map((v, n) => (v == null ? "" : point(v, n))).join("");
  const dots = svg("path", { class: "line dots", "data-tone": tone, d: d.replaceAll("L", "M") });
  return [svg("path", { class: "line", "data-tone": tone, d }), dots];
}

/** @param {Series[]} series @param {"bars" | "lines"} shape */
function drawing(series, shape) {
  const top = ceiling(Math.max(1, ...series.flatMap(({ values }) => values.map((value) => value ?? 0))));
  const viewBox = `0 0 ${series[0]?.values.length || 1} ${HEIGHT}`;
  const shapes = series.map((each) => (shape === "bars" ? bars(each, top) : line(each, top)));
  return { top, picture: svg("svg", { viewBox, preserveAspectRatio: "none", "aria-hidden": true }, shapes) };
}

/** @param {Series[]} series */
export const sparkline = (series) => h("div.sparkline", {}, drawing(series, "bars").picture);

/** @param {string} title @param {"bars" | "lines"} shape @param {(value: number) => string} format */
export function chart(title, shape, format) {
  /** @type {{times: number[], series: Series[]}} */
  let data = { times: [], series: [] };
  let pointed = -1;
  const [legend, scale, span, canvas] = [h("div.legend"), h("div.scale"), h("div.span"), h("div.canvas")];
  const plot = h(
    "div.plot",
    {
      tabindex: 0,
      role: "slider",
      "aria-label": `${title} over time`,
      onpointermove: (/** @type {PointerEvent} */ event) => {
        const { left, width } = plot.getBoundingClientRect();
        point(Math.floor(((event.clientX - left) / width) * data.times.length));
      },
      onpointerleave: () => point(-1),
      onfocus: () => pointed < 0 && point(data.times.length - 1),
      onblur: () => point(-1),
      onkeydown: (/** @type {KeyboardEvent} */ { key }) => {
        const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
        if (step) point(Math.max(0, pointed + step));
      },
    },
    canvas,
  );

  /** @param {number} step */
  function point(step) {
    pointed = Math.min(step, data.times.length - 1);
    const at = data.times[pointed];
    const items = data.series.map(({ title, tone, values }) => {
      const value = values[pointed];
      return h("span", { "data-tone": tone }, title, at !== undefined && ` ${value == null ? "–" : format(value)}`);
    });
    fill(legend, at !== undefined && h("time", {}, moment(at)), items);
    plot.toggleAttribute("data-pointed", at !== undefined);
    plot.style.setProperty("--at", String((pointed + 0.5) / data.times.length));
    plot.ariaValueNow = String(Math.max(0, pointed));
    plot.ariaValueText = [...legend.children].map((item) => item.textContent).join(", ");
  }

  return {
    element: h("section.card.chart", {}, h("header", {}, h("h3", {}, title), legend), scale, plot, span),
    /** @param {number[]} times @param {Series[]} series */
    show(times, series) {
      data = { times, series };
      const { top, picture } = drawing(series, shape);
      fill(canvas, picture);
      fill(
        scale,
        [top, top / 2].map((value) => h("span", {}, format(value))),
        h("span", {}, "0"),
      );
      fill(span, h("span", {}, moment(times[0] ?? 0)), h("span", {}, "now"));
      point(pointed);
    },
  };
}
