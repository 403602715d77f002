/** Reading a JSON Schema for as much as a form needs. The hub does the real validation. */

import { asText } from "../lib/dom.js";
import { isNumber, isObject, listOf, same } from "../lib/json.js";

const MAX_STEPS = 200;

/** @typedef {"choice" | "choices" | "boolean" | "string" | "number" | "array" | "object" | "union" | "json"} Kind */

/**
 * With references followed, `allOf` merged, and "or null" taken off.
 * @param {Json} schema @param {Json} root @param {{left: number}} budget Ends a cycle of references.
 * @returns {Json}
 */
export function resolve(schema, root, budget = { left: MAX_STEPS }) {
  if (!isObject(schema) || budget.left-- <= 0) return {};
  const { $ref, allOf, anyOf, oneOf, ...own } = schema;
  const branches = listOf(anyOf ?? oneOf).filter((branch) => branch?.type !== "null");
  const parts = [
    ...($ref ? [pointedAt($ref, root)] : []),
    ...listOf(allOf),
    ...(branches.length === 1 ? branches : []),
  ];
  const merged = [...parts.map((part) => resolve(part, root, budget)), own].reduce(merge, {});
  if (branches.length > 1) merged.anyOf = branches;
  if (Array.isArray(merged.type)) {
    const types = merged.type.filter((/** @type {Json} */ type) => type !== "null");
    merged.type = types.length === 1 ? types[0] : undefined;
  }
  return merged;
}

/** @param {Json} a @param {Json} b */
function merge(a, b) {
  const properties = (a.properties || b.properties) && { ...a.properties, ...b.properties };
  return { ...a, ...b, properties, required: [...listOf(a.required), ...listOf(b.required)] };
}

/** Only within the schema itself. @param {Json} reference @param {Json} root */
function pointedAt(reference, root) {
  const [start, ...steps] = asText(reference).split("/");
  const follow = (/** @type {Json} */ at, /** @type {string} */ step) =>
    at?.[step.replaceAll("~1", "/").replaceAll("~0", "~")];
  return start === "#" ? steps.reduce(follow, root) : undefined;
}

/** @param {Json} schema Resolved. @returns {{value: Json, label: string}[]} */
export function optionsOf(schema) {
  const option = (/** @type {Json} */ value, /** @type {Json} */ title) => ({
    value,
    label: asText(title ?? value ?? "null"),
  });
  if ("const" in schema) return [option(schema.const, null)];
  if (Array.isArray(schema.enum)) return listOf(schema.enum).map((value, n) => option(value, schema.enumNames?.[n]));
  const branches = listOf(schema.anyOf);
  return branches.every((b) => isObject(b) && "const" in b) ? branches.map((b) => option(b.const, b.title)) : [];
}

/** @param {Json} schema Resolved. @param {Json} root @returns {Kind} */
export function kindOf(schema, root) {
  if (optionsOf(schema).length) return "choice";
  if (Object.keys(schema.properties ?? {}).length) return "object";
  if (schema.type === "string" || schema.type === "boolean") return schema.type;
  if (schema.type === "number" || schema.type === "integer") return "number";
  if (schema.type === "array" && !schema.prefixItems && !Array.isArray(schema.items)) {
    return optionsOf(resolve(schema.items, root)).length ? "choices" : "array";
  }
  return schema.anyOf ? "union" : "json";
}

/** Whether the schema's control can show the value without changing it. @param {Json} schema @param {Json} root @param {Json} value */
export function fits(schema, root, value) {
  const isAmong = (/** @type {Json} */ of, /** @type {Json} */ item) => optionsOf(of).some((o) => same(o.value, item));
  /** @type {Record<Kind, () => boolean>} */
  const tests = {
    choice: () => isAmong(schema, value),
    choices: () =>
      Array.isArray(value) &&
      new Set(value).size === value.length &&
      value.every((item) => isAmong(resolve(schema.items, root), item)),
    boolean: () => typeof value === "boolean",
    string: () => typeof value === "string",
    number: () => isNumber(value),
    array: () => Array.isArray(value),
    object: () => isObject(value),
    union: () => true,
    json: () => true,
  };
  return tests[kindOf(schema, root)]();
}

/** A few words on what it takes. @param {Json} schema Resolved. */
export function summary(schema) {
  const { minimum: low, maximum: high } = schema;
  const range = [low != null && `≥ ${asText(low)}`, high != null && `≤ ${asText(high)}`];
  return [schema.type, schema.format, ...range].filter(Boolean).map(asText).join(" · ");
}
