/** JSON that keeps every digit of a large integer, where the browser allows it. */

/** @param {string} text @returns {Json} */
export function parse(text) {
  const raw = JSON.rawJSON;
  if (!raw || !/\d{16}/.test(text)) return JSON.parse(text);
  /** @type {(key: string, value: Json, context?: {source?: string}) => Json} */
  const exactly = (_, value, { source = "" } = {}) =>
    /^-?\d+$/.test(source) && !Number.isSafeInteger(value) ? raw(source) : value;
  return JSON.parse(text, exactly);
}

/** @param {Json} value */
export const pretty = (value) => JSON.stringify(value, null, 2) ?? "";

/** @param {Json} value */
export const isNumber = (value) => typeof value === "number" || Boolean(JSON.isRawJSON?.(value));

/** @param {Json} value @returns {boolean} */
export const isObject = (value) =>
  typeof value === "object" && value !== null && !Array.isArray(value) && !isNumber(value);

/** @param {Json} value @returns {Json[]} */
export const listOf = (value) => (Array.isArray(value) ? value : []);

/** @param {Json} a @param {Json} b */
export const same = (a, b) => JSON.stringify(a) === JSON.stringify(b);
