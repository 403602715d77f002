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
  /** @type {Schema<"Approval">[]} */
  approvals: [],
  /** @type {Schema<"DefinitionChange">[]} */
  withheld: [],
  /** Why the last look failed. @type {unknown} */
  fault: undefined,
  /** Look again now. */
  refresh() {},
};

/** @param {AbortSignal} [signal] */
export async function look(signal) {
  // One after the other, which takes one connection.
  hub.info = await api("get", "/api/hub", { signal });
  hub.servers = await api("get", "/api/servers", { signal });
  hub.approvals = await api("get", "/api/approvals", { signal });
  hub.withheld = await api("get", "/api/changes", { signal });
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
