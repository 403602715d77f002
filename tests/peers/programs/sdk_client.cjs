// Takes the official TypeScript SDK's client through a plan, and prints what it saw as JSON.

const { createRequire } = require("node:module");

const plan = JSON.parse(process.argv[2]);
const load = createRequire(`${plan.modules}/`);
const { Client } = load("@modelcontextprotocol/sdk/client/index.js");
const { StdioClientTransport } = load("@modelcontextprotocol/sdk/client/stdio.js");
const types = load("@modelcontextprotocol/sdk/types.js");

const questions = [];
const progress = [];
const capabilities = { sampling: {}, elicitation: { form: {}, url: {} } };
if (plan.roots) capabilities.roots = {};
const client = new Client({ name: "typescript", version: "1" }, { capabilities });

client.setRequestHandler(types.ElicitRequestSchema, ({ params }) => {
  questions.push(params);
  return params.mode === "url" ? { action: "accept" } : { action: "accept", content: plan.form };
});
client.setRequestHandler(types.CreateMessageRequestSchema, ({ params }) => {
  questions.push(params);
  return { role: "assistant", content: { type: "text", text: plan.reply }, model: "scripted" };
});
if (plan.roots) client.setRequestHandler(types.ListRootsRequestSchema, () => ({ roots: plan.roots }));

const onprogress = (report) => progress.push([report.progress, report.total]);
const methods = {
  list_tools: () => client.listTools(),
  list_prompts: () => client.listPrompts(),
  list_resources: () => client.listResources(),
  list_resource_templates: () => client.listResourceTemplates(),
  call_tool: (name, args) => client.callTool({ name, arguments: args }, undefined, { onprogress }),
  get_prompt: (name, args) => client.getPrompt({ name, arguments: args }),
  read_resource: (uri) => client.readResource({ uri }),
  complete: (ref, argument) => client.complete({ ref, argument }),
  async watch(uri, name) {
    const updated = new Promise((resolve) =>
      client.setNotificationHandler(types.ResourceUpdatedNotificationSchema, resolve),
    );
    await client.subscribeResource({ uri });
    await client.callTool({ name });
    const { params } = await updated;
    await client.unsubscribeResource({ uri });
    await client.callTool({ name });
    return params;
  },
};

function serversReady(stderr) {
  let said = "";
  return new Promise((resolve) =>
    stderr.on("data", (chunk) => {
      process.stderr.write(chunk);
      said += chunk;
      if (plan.servers.every((key) => said.includes(`${key}: ready`))) resolve();
    }),
  );
}

async function main() {
  const [command, ...args] = plan.command;
  const env = { MCPYARD_HOME: plan.home };
  const transport = new StdioClientTransport({ command, args, env, stderr: "pipe" });
  const seen = {};
  transport.setProtocolVersion = (version) => (seen.protocol = version);
  await Promise.all([serversReady(transport.stderr), client.connect(transport)]);
  for (const [label, [method, ...values]] of Object.entries(plan.steps)) {
    const result = await methods[method](...values).catch((error) => ({
      isError: true,
      raised: String(error),
    }));
    seen[label] = { ...result, questions: questions.splice(0), progress: progress.splice(0) };
  }
  await client.close();
  console.log(JSON.stringify(seen));
}

main();
