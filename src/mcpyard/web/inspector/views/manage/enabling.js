/** Enabling an entry. What is confirmed is always the plan that is on the screen. */

import { fieldsFor } from "../../forms/fields.js";
import { api } from "../../lib/api.js";
import { fill, h } from "../../lib/dom.js";
import { same } from "../../lib/json.js";
import { notice, section } from "../../ui/blocks.js";
import { textBlock } from "../../ui/code.js";
import { toast } from "../../ui/controls.js";
import { dialog } from "../../ui/dialog.js";

/** @param {string} name @param {string} version @param {() => unknown} changed */
export async function enable(name, version, changed) {
  const body = h("div.stack");
  /** @param {Json} chosen */
  const planFor = (chosen) => api("post", "/api/registry/plan", { body: { name, version, ...chosen } });
  let plan = await planFor({}).catch(() => planFor({ replace: true }));
  let fields = fieldsFor(schemaOf(plan));

  /** @param {Child} [news] */
  function draw(news) {
    const cautions = [...(plan.cautions ?? []), ...(plan.servers ?? []).flatMap((server) => server.cautions ?? [])];
    const servers = (plan.servers ?? []).map(({ key, runs, env, headers }) => {
      const settings = Object.entries({ ...env, ...headers }).map(([name, value]) => `${name}=${value}`);
      return section(`${key} will run`, textBlock([runs, ...settings].join("\n")));
    });
    fill(
      body,
      servers,
      cautions.map((text) => notice("warn", text)),
      fields.element,
      news,
    );
  }

  async function run() {
    const [chosen, seen] = [fields.read(), plan];
    plan = await planFor(chosen);
    if (!same(plan.servers, seen.servers)) {
      fields = fieldsFor(schemaOf(plan), chosen);
      draw(notice("busy", "The command above now has your values. Check it, then press Enable again."));
      return false;
    }
    await api("post", "/api/registry/enabled", { body: { name, version, ...chosen, confirm: plan.digest } });
    toast(`${plan.key} is enabled.`);
    await changed();
    return true;
  }

  draw();
  dialog(`Enable ${name}`, body, { label: "Enable", run });
}

/** @param {Schema<"Plan">} plan */
function schemaOf({ key, servers = [], variables = [] }) {
  const [only] = servers.length === 1 ? servers : [];
  const values = {
    properties: Object.fromEntries(
      variables.map(({ name, description, choices, isSecret, default: usual }) => [
        name,
        {
          type: "string",
          description,
          enum: choices.length ? choices : undefined,
          writeOnly: isSecret,
          examples: [usual],
        },
      ]),
    ),
    required: variables.filter((each) => each.isRequired && each.default === null).map((each) => each.name),
    description: `A value may refer to a variable of the hub's, as in \${NAME}.`,
  };
  const properties = {
    key: { type: "string", default: key, description: "Its name in the hub." },
    ...((only?.ways?.length ?? 0) > 1 && { via: { enum: only?.ways, default: only?.via } }),
    ...(variables.length > 0 && { values }),
    replace: { type: "boolean", default: false, description: "Replace what has that name now." },
  };
  return { properties, required: ["key", "values"] };
}
