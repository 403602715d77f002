/** The controls for single values. One that is left empty reads as undefined. */

import { asText, fill, h, newId } from "../lib/dom.js";
import { isNumber, parse, pretty, same } from "../lib/json.js";
import { gathered } from "../lib/live.js";
import { optionsOf, resolve } from "./schema.js";

/** @typedef {{element: HTMLElement, read: () => Json}} Control */
/**
 * @typedef {object} Place
 * @property {Json} schema Resolved.
 * @property {Json} root The whole schema, which references point into.
 * @property {Json} value What it has at first.
 * @property {boolean} required
 * @property {string} id For the element that the label names.
 * @property {number} depth
 * @property {(typed: string) => Promise<string[]>} [suggest]
 */

const SUGGEST_MS = 150;

/** @param {Place} place */
const common = ({ id, required }) => ({ id, required, "aria-describedby": `${id}-about`, spellcheck: "false" });

/** @param {Place} place @returns {Control} */
export function stringInput(place) {
  const { schema, value, suggest } = place;
  const attributes = { ...common(place), required: place.required && value !== "" };
  const input =
    suggest || schema.writeOnly
      ? h("input", { ...attributes, type: schema.writeOnly ? "password" : "text", autocomplete: "off" })
      : h("textarea", { ...attributes, rows: 1, onkeydown: submitOnEnter });
  input.value = value ?? "";
  input.placeholder = asText(schema.examples?.[0]);
  const read = () => input.value || (value === "" ? "" : undefined);
  return { element: suggest ? h("div", {}, input, suggestions(input, suggest)) : input, read };
}

/** Shift with Enter makes a new line. @param {KeyboardEvent & {target: HTMLTextAreaElement}} event */
function submitOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.ctrlKey || event.metaKey || event.isComposing) return;
  event.preventDefault();
  event.target.form?.requestSubmit();
}

/** @param {HTMLInputElement | HTMLTextAreaElement} input @param {(typed: string) => Promise<string[]>} suggest */
function suggestions(input, suggest) {
  const options = h("datalist", { id: newId() });
  const update = gathered(SUGGEST_MS, async () => {
    const typed = input.value;
    const values = await suggest(typed);
    if (typed === input.value)
      fill(
        options,
        values.map((value) => h("option", { value })),
      );
  });
  input.setAttribute("list", options.id);
  input.addEventListener("input", update);
  input.addEventListener("focus", update);
  return options;
}

/**
 * Text that has to be parsed. What does not parse stops the form, but is never lost.
 * @param {HTMLInputElement | HTMLTextAreaElement} input @param {(text: string) => Json} convert Throws the complaint.
 * @returns {Control}
 */
function parsing(input, convert) {
  function read() {
    input.setCustomValidity("");
    try {
      return input.value.trim() ? convert(input.value.trim()) : undefined;
    } catch (error) {
      input.setCustomValidity(/** @type {Error} */ (error).message);
      return input.value;
    }
  }
  input.addEventListener("input", read);
  return { element: input, read };
}

/** @param {Place} place */
export function numberInput(place) {
  const { type, minimum, maximum } = place.schema;
  const input = h("input.short", { ...common(place), autocomplete: "off", value: pretty(place.value) });
  return parsing(input, (text) => {
    const value = /^-?[1-9]\d*$/.test(text) ? parse(text) : Number(text);
    if (!isNumber(value) || (typeof value === "number" && !Number.isFinite(value))) throw new Error("Enter a number.");
    if (type === "integer" && Number(text) % 1) throw new Error("Enter a whole number.");
    if (typeof minimum === "number" && Number(text) < minimum) throw new Error(`Enter at least ${minimum}.`);
    if (typeof maximum === "number" && Number(text) > maximum) throw new Error(`Enter at most ${maximum}.`);
    return value;
  });
}

/** @param {Place} place */
export function jsonInput(place) {
  const placeholder = { object: "{ }", array: "[ ]" }[asText(place.schema.type)] ?? "JSON";
  return parsing(h("textarea.mono", { ...common(place), rows: 1, placeholder }, pretty(place.value)), parse);
}

/** @param {Place} place @returns {Control} */
export function choiceInput(place) {
  const options = optionsOf(place.schema);
  const select = h(
    "select",
    common(place),
    h("option", { value: "" }, place.required ? "Choose…" : "Not set"),
    options.map(({ label }, n) => h("option", { value: n }, label)),
  );
  const isForced = place.required && options.length === 1;
  select.selectedIndex = isForced ? 1 : options.findIndex(({ value }) => same(value, place.value)) + 1;
  return { element: select, read: () => options[select.selectedIndex - 1]?.value };
}

/** A checkbox cannot say "not set", so it serves only where there must be a value. @param {Place} place @returns {Control} */
export function booleanInput(place) {
  if (place.value === undefined && !place.required) return choiceInput({ ...place, schema: { enum: [true, false] } });
  const box = h("input", { ...common(place), type: "checkbox", required: false, checked: place.value === true });
  return { element: box, read: () => box.checked };
}

/** @param {Place} place @returns {Control} */
export function choicesInput({ schema, root, value, required, id }) {
  /** @type {Json[]} In the order in which they were ticked. */
  let ticked = value ?? [];
  const boxes = optionsOf(resolve(schema.items, root)).map((option) => {
    const others = () => ticked.filter((item) => !same(item, option.value));
    const onchange = () => {
      ticked = box.checked ? [...others(), option.value] : others();
    };
    const box = h("input", { type: "checkbox", checked: others().length < ticked.length, onchange });
    return h("label", {}, box, option.label);
  });
  return {
    element: h("div.choices", { role: "group", "aria-labelledby": `${id}-label` }, boxes),
    read: () => (ticked.length || required || value ? ticked : undefined),
  };
}
