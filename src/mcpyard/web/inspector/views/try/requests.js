/** Requests to the hub, made as a client would make them. */

import { stream } from "../../lib/api.js";
import { asText } from "../../lib/dom.js";
import { quoted, visible } from "../../lib/format.js";
import { hub } from "../../lib/hub.js";

/** @typedef {{method: string, params: Json, bundle?: string | null}} McpRequest */

/** @type {Record<string, string>} */
const COMMANDS = { "tools/call": "call", "prompts/get": "prompt", "resources/read": "read" };

/** Closing the stream is what cancels it. @param {McpRequest} body @param {AbortSignal} signal */
export const happenings = (body, signal) => stream("post", "/api/try", { body, signal });

/** For a request that is not expected to ask anything. @param {McpRequest} request @returns {Promise<Json>} */
export async function resultFor(request) {
  const life = new AbortController();
  for await (const happening of happenings(request, life.signal)) {
    if (happening.type === "result") return happening.result;
    if (happening.type === "error") throw new Error(happening.message);
    if (happening.type === "question") {
      life.abort();
      throw new Error("The server has a question about this. Ask for it under Resources to answer.");
    }
  }
  throw new Error("The hub stopped before it answered.");
}

/** A command for a POSIX shell that does the same. @param {McpRequest} request */
export function commandFor({ method, params, bundle }) {
  const json = (/** @type {Json} */ value) => visible(JSON.stringify(value));
  const here = new URL(".", location.href).href;
  const command = COMMANDS[method];
  if (!command) {
    const headers = `-H "Authorization: Bearer $(mcpyard token)" -H 'Content-Type: application/json'`;
    return `curl ${headers} -d ${quoted(json({ method, params, bundle }))} ${quoted(`${here}api/try`)}`;
  }
  const name = asText(params.name ?? params.uri);
  const server = hub.info?.target && !bundle ? hub.info.target : `${here}mcp${bundle ? `/${bundle}` : ""}`;
  const given = Object.keys(params.arguments ?? {}).length ? [json(params.arguments)] : [];
  const words = ["mcpyard", command, "--server", server, ...(name.startsWith("-") ? ["--"] : []), name, ...given];
  return words.map(quoted).join(" ");
}
