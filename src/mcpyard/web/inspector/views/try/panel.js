/** One tool, prompt, resource or template, ready to be tried. */

import { editor, form, submitButton } from "../../forms/editor.js";
import { asText, h } from "../../lib/dom.js";
import { visible } from "../../lib/format.js";
import { isObject, listOf } from "../../lib/json.js";
import { badge, fold, heading, prose, section } from "../../ui/blocks.js";
import { jsonBlock } from "../../ui/code.js";
import { button, copy } from "../../ui/controls.js";
import { commandFor, resultFor } from "./requests.js";
import { runner } from "./runner.js";
import { expand, variablesOf } from "./template.js";

/** @typedef {"tool" | "prompt" | "resource" | "template" | "uri"} Sort */
/** @typedef {{sort: Sort, id: string, server: string | null, definition: Json}} Item */
/**
 * @typedef {object} Way
 * @property {string} verb
 * @property {string} method
 * @property {(item: Item) => Json} [schema]
 * @property {(item: Item, values: Json) => Json} params
 * @property {(item: Item) => Json} [reference] What completion is asked about.
 */

/** @type {Way["params"]} */
const byName = ({ id }, values) => ({ name: id, arguments: values });
const READ = { verb: "Read", method: "resources/read" };

/** @type {Record<Sort, Way>} */
const WAYS = {
  tool: { verb: "Call", method: "tools/call", schema: (item) => item.definition.inputSchema ?? {}, params: byName },
  prompt: {
    verb: "Get",
    method: "prompts/get",
    schema: (item) => texts(listOf(item.definition.arguments).filter(isObject)),
    params: byName,
    reference: ({ id }) => ({ type: "ref/prompt", name: id }),
  },
  resource: { ...READ, params: ({ id }) => ({ uri: id }) },
  template: {
    ...READ,
    schema: ({ id }) => texts(variablesOf(id)),
    params: ({ id }, values) => ({ uri: expand(id, values) }),
    reference: ({ id }) => ({ type: "ref/resource", uri: id }),
  },
  uri: { ...READ, schema: () => texts([{ name: "uri", required: true }]), params: (_, values) => values },
};

/** @type {Record<string, [string, Tone]>} */
const HINTS = {
  readOnlyHint: ["read-only", "good"],
  destructiveHint: ["destructive", "bad"],
  idempotentHint: ["idempotent", "plain"],
  openWorldHint: ["open world", "plain"],
};

/** The schema for arguments that are all text. @param {Json[]} wanted */
function texts(wanted) {
  const properties = wanted.map(({ name, title, description }) => [
    asText(name),
    { type: "string", title, description },
  ]);
  return { properties: Object.fromEntries(properties), required: wanted.filter((a) => a.required).map((a) => a.name) };
}

/** @param {Item} item @param {string | null} bundle @param {Json} [values] To begin with. */
export function panel(item, bundle, values) {
  const { definition, sort, id, server } = item;
  const { verb, method, schema, params, reference } = WAYS[sort];
  const outcome = runner();

  /** @param {string} name @param {string} value */
  async function suggest(name, value) {
    const asked = { ref: reference?.(item), argument: { name, value }, context: { arguments: fields?.read() } };
    // A server that cannot complete is no reason to interrupt someone who is typing.
    const result = await resultFor({ method: "completion/complete", params: asked, bundle }).catch(() => ({}));
    return listOf(result.completion?.values).map(asText);
  }

  /** @type {ReturnType<typeof editor> | undefined} */
  const fields = schema && editor("Arguments", schema(item), values, reference && suggest);
  const request = () => ({ method, params: params(item, fields?.read() ?? {}), bundle });
  const watch = { method: "subscriptions/listen", params: { notifications: { resourceSubscriptions: [id] } }, bundle };
  const actions = h(
    "div.actions",
    {},
    submitButton(verb),
    sort === "resource" && button("Watch", () => void outcome.run(watch)),
    button("Copy as command", () => copy(commandFor(request())), { kind: "quiet", icon: "terminal" }),
  );
  const tags = [
    server && badge(server),
    definition.mimeType && badge(asText(definition.mimeType)),
    Object.entries(HINTS).map(([hint, [text, tone]]) => definition.annotations?.[hint] === true && badge(text, tone)),
    h("span.muted", {}, visible(asText(definition.title ?? definition.annotations?.title))),
  ];
  const element = h(
    "div.stack.wide",
    {},
    h("div.stack", {}, heading(h("span.mono", {}, visible(id)), tags), prose(definition.description)),
    form(() => outcome.run(request()), fields && section("Arguments", fields.element, fields.modes), actions),
    outcome.element,
    sort !== "uri" && fold("Definition", () => jsonBlock(definition)),
  );
  return { element, definition, read: () => fields?.read(), isRunning: outcome.isRunning };
}
