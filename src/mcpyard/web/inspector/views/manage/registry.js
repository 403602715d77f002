/** The registry: finding entries, and adding and retiring them. */

import { objectInput } from "../../forms/editor.js";
import { fieldsFor } from "../../forms/fields.js";
import { api } from "../../lib/api.js";
import { asText, h } from "../../lib/dom.js";
import { count, visible } from "../../lib/format.js";
import { hub } from "../../lib/hub.js";
import { gathered } from "../../lib/live.js";
import { empty, loader, page, prose, section, table } from "../../ui/blocks.js";
import { jsonBlock } from "../../ui/code.js";
import { button, searchBox, toast } from "../../ui/controls.js";
import { confirmed, dialog } from "../../ui/dialog.js";
import { pages } from "../../ui/pages.js";
import { stateBadge } from "../../ui/verdicts.js";
import { apartNotice } from "./apart.js";
import { enable } from "./enabling.js";

const TYPING_MS = 200;
const EXAMPLE = {
  name: "com.example/notes",
  description: "Keeps notes",
  version: "1.0.0",
  remotes: [{ type: "streamable-http", url: "https://example.com/mcp" }],
};

/** @type {OpenView} */
export function registryView(signal) {
  let text = "";
  const [enabled, entries] = [h("div.stack"), h("div.stack")];
  const paging = pages(() => loadEntries());
  const loadEnabled = loader(enabled, async () => {
    const all = await api("get", "/api/registry/enabled", { signal });
    return all.length > 0 && section("Enabled", enabledTable(all, changed));
  });
  const loadEntries = loader(entries, async () => {
    const query = { text, version: "latest", cursor: paging.cursor() };
    const { servers, metadata } = await api("get", "/v0.1/servers", { query, signal });
    if (servers.length) return [entryTable(servers, changed), paging.buttons(metadata.nextCursor)];
    if (text) return empty("search", "Nothing matches", "The search looks at names, titles and descriptions.");
    return empty("registry", "The registry is empty", "Copy another registry with Sync, or publish a `server.json`.");
  });
  const find = gathered(TYPING_MS, paging.restart);
  const search = searchBox("Search the registry", (words) => {
    text = words;
    find();
  });
  function changed() {
    hub.refresh();
    return Promise.all([loadEnabled(), loadEntries()]);
  }
  const actions = [
    button("Sync", () => sync(changed), { icon: "restart" }),
    button("Publish", () => publish(changed), { kind: "primary", icon: "add" }),
  ];
  const about = "Servers and bundles that are available. Nothing runs until you enable it.";
  return { element: page("Registry", about, actions, apartNotice(), enabled, section("Available", entries, search)) };
}

/** @param {Schema<"Enabled">[]} all @param {() => unknown} changed */
function enabledTable(all, changed) {
  const disable = (/** @type {string} */ key) =>
    confirmed(`Disable ${key}?`, "It leaves the hub, with the values that it was given.", "Disable", () =>
      api("delete", "/api/registry/enabled/{key}", { path: { key } }).then(changed),
    );
  return table(all, {
    Server: ({ key }) => h("strong", {}, key),
    Entry: ({ name, version }) => `${name} ${version}`,
    Runs: ({ runs }) => h("code", {}, visible(runs)),
    State: ({ health }) => health.map(({ state }) => stateBadge(state)),
    "": ({ key }) => button("Disable", () => disable(key), { about: `Disable ${key}` }),
  });
}

/** @param {Schema<"RegistryEntry">[]} entries @param {() => unknown} changed */
function entryTable(entries, changed) {
  const rows = entries.map(({ server, _meta }) => ({
    server: /** @type {Json} */ (server),
    status: _meta["io.modelcontextprotocol.registry/official"].status,
  }));
  return table(rows, {
    Entry: ({ server }) => [h("strong", {}, visible(server.name)), h("div.muted", {}, prose(server.description))],
    Version: ({ server, status }) =>
      h("span.tags", {}, asText(server.version), status !== "active" && stateBadge(status)),
    "": ({ server, status }) => [
      button("Details", () => details(server, status, changed), { kind: "quiet", about: `Details of ${server.name}` }),
      button("Enable", () => enable(server.name, server.version, changed), { about: `Enable ${server.name}` }),
    ],
  });
}

/** @param {Json} server @param {string} status @param {() => unknown} changed */
function details(server, status, changed) {
  const [namespace, name] = server.name.split("/");
  const description = "Deleting a version that is enabled also takes it out of the hub.";
  const properties = { status: { enum: ["active", "deprecated", "deleted"], description } };
  const fields = fieldsFor({ properties, required: ["status"] }, { status });
  const path = { namespace, name, version: server.version };
  const run = () =>
    api("patch", "/v0.1/servers/{namespace}/{name}/versions/{version}/status", { path, body: fields.read() }).then(
      changed,
    );
  dialog(visible(server.name), [jsonBlock(server), fields.element], { label: "Set status", run });
}

/** @param {() => unknown} changed */
function publish(changed) {
  const input = objectInput("server.json", EXAMPLE);
  const run = () => api("post", "/v0.1/publish", { body: input.read() }).then(changed);
  const about = h("p.muted", {}, "Paste its server.json. Publishing runs nothing and contacts nothing.");
  dialog("Publish a server", [about, input.element], { label: "Publish", run });
}

/** @param {() => unknown} changed */
function sync(changed) {
  /** @type {Required<Record<keyof Schema<"SyncRequest">, Json>>} */
  const properties = {
    url: { type: "string", description: "The address of a registry that has the MCP Registry API." },
    token: { type: "string", writeOnly: true, description: "If that registry needs one." },
    full: { type: "boolean", default: false, description: "Read everything again, not only what has changed." },
  };
  const fields = fieldsFor({ properties, required: ["url"] });
  async function run() {
    const { read = 0, added, updated, skipped } = await api("post", "/api/registry/sync", { body: fields.read() });
    toast(`Read ${count(read, "version")}: ${added} added, ${updated} updated, ${skipped} skipped.`);
    await changed();
  }
  dialog("Copy from another registry", fields.element, { label: "Sync", run });
}
