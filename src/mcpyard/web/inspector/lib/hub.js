/** What every view wants to know of the hub, kept fresh. */

import { api } from "./api.js";
import { repeat } from "./live.js";

const SECONDS = 2;
const changes = new EventTarget();

export const hub = {
  /** @type {Schema<"HubInfo"> | undefined} */
  info: undefined,
  /** @type {Schema<"ServerStatus">[]} */
  servers: [],
  /** Why the last look failed. @type {unknown} */
  fault: undefined,
  /** Look again now. */
  refresh() {},
};

/** @param {AbortSignal} [signal] */
export async function look(signal) {
  [hub.info, hub.servers] = await Promise.all([
    api("get", "/api/hub", { signal }),
    api("get", "/api/servers", { signal }),
  ]);
  announce(undefined);
}

/** @param {unknown} fault */
function announce(fault) {
  hub.fault = fault;
  changes.dispatchEvent(new Event("change"));
}

/** @param {AbortSignal} signal */
export function keepLooking(signal) {
  hub.refresh = repeat(signal, SECONDS, look, announce);
}

/** Calls the listener now, and after each look. @param {AbortSignal} signal @param {() => void} listener */
export function onLook(signal, listener) {
  changes.addEventListener("change", listener, { signal });
  listener();
}
