/** The view and what is open in it, kept in the fragment: `#/try/tools/NAME`. */

/** @param {string[]} parts */
export const addressOf = (...parts) => `#/${parts.map((part) => encodeURIComponent(part.toWellFormed())).join("/")}`;

/** @param {string[]} parts */
export function go(...parts) {
  location.hash = addressOf(...parts);
}

export function currentParts() {
  try {
    return location.hash.split("/").slice(1).map(decodeURIComponent);
  } catch {
    return [];
  }
}
