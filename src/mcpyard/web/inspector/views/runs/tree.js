/** A run as a tree, each step with its tokens and its place in time. */

import { fill, h } from "../../lib/dom.js";
import { duration, number, visible } from "../../lib/format.js";
import { dot, fold, notice, section } from "../../ui/blocks.js";
import { textBlock } from "../../ui/code.js";
import { toneOf } from "../../ui/verdicts.js";

/** @typedef {Schema<"Run">} Run */
/** @typedef {NonNullable<Run["steps"]>[number]} Step */

const UNKNOWN = "The hub stopped during this call, so it may or may not have had its effect.";

/** @param {Run | Step} node */
export const tokensOf = ({ inputTokens = 0, outputTokens = 0 }) => inputTokens + outputTokens;

/** @param {Run | Step} node */
const startOf = (node) => Date.parse(node.beganAt ?? "") / 1000;

/** @param {Run} run @returns {number} */
const endOf = (run) =>
  (run.steps ?? []).reduce(
    (end, step) => Math.max(end, startOf(step) + (step.seconds ?? 0), step.run ? endOf(step.run) : 0),
    startOf(run) + (run.seconds ?? 0),
  );

export function runTree() {
  const body = h("div.tree");
  const element = section("Steps", body);
  element.hidden = true;

  /** What is open, and what has the focus, stay so. @param {Run} top */
  function show(top) {
    const opened = new Set([...body.querySelectorAll("details[open]")].map((details) => details.id));
    const focused = document.activeElement?.closest(".tree details")?.id;
    const [start, length] = [startOf(top), endOf(top) - startOf(top) || 1];

    /** @param {Run} run @param {number} depth @returns {HTMLElement} */
    function branch(run, depth) {
      const items = (run.steps ?? []).map((step) => {
        const node = step.run ?? step;
        const [tone, seconds] = [toneOf(node.status ?? "running"), node.seconds || step.seconds || 0];
        const kind = step.run ? "agent" : step.kind;
        const summary = [
          h(
            "span.what",
            {},
            dot(tone),
            h("span.kind", {}, kind),
            h("span.mono", {}, visible(step.run?.agent ?? step.name)),
            tone !== "good" && h("span.muted", {}, node.status),
          ),
          h(
            "span.track",
            {},
            h("span", { "data-kind": kind, "--from": (startOf(step) - start) / length, "--share": seconds / length }),
          ),
          h("span.figure", {}, tokensOf(node) > 0 && [number(tokensOf(node)), h("span.unseen", {}, " tokens")]),
          h("span.figure", {}, duration(seconds * 1000)),
        ];
        const details = fold(summary, () => inside(step));
        details.id = `step-${run.id}-${step.id}`;
        details.open = opened.has(details.id);
        return h(
          "li",
          { "--depth": depth + Number(step.id.includes(".")) },
          details,
          step.run && branch(step.run, depth + 2),
        );
      });
      return h("ul", {}, items);
    }

    const titles = ["Step", "", "Tokens", "Time"].map((title, n) => h(n < 2 ? "span" : "span.figure", {}, title));
    fill(body, h("div.titles", { "aria-hidden": true }, titles), branch(top, 0));
    element.hidden = !top.steps?.length;
    if (focused) document.getElementById(focused)?.querySelector("summary")?.focus({ preventScroll: true });
  }

  return { element, show };
}

/** @param {Step} step */
function inside(step) {
  const { inputTokens = 0, outputTokens = 0 } = step.run ?? step;
  const labelled = (/** @type {string} */ title, /** @type {unknown} */ text) =>
    Boolean(text) && h("figure", {}, h("figcaption", {}, title), textBlock(text));
  return [
    step.status === "unknown" && notice("warn", UNKNOWN),
    labelled("Arguments", step.arguments),
    labelled(step.kind === "tool" ? "Result" : "Reply", step.text),
    h(
      "p.help",
      {},
      inputTokens + outputTokens > 0 && `${number(inputTokens)} tokens read, ${number(outputTokens)} written.`,
    ),
  ];
}
