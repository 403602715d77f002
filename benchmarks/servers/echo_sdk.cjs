// The same server on the official TypeScript SDK, with sessions, on Node's own HTTP server.
const { randomUUID } = require("node:crypto");
const { createServer } = require("node:http");
const { McpServer } = require("@modelcontextprotocol/sdk/server/mcp.js");
const { StreamableHTTPServerTransport } = require("@modelcontextprotocol/sdk/server/streamableHttp.js");
const { z } = require("zod");

const sessions = new Map();

async function newSession() {
  const server = new McpServer({ name: "echo", version: "1" });
  const about = { description: "Return the text.", inputSchema: { text: z.string() } };
  server.registerTool("echo", about, async ({ text }) => ({ content: [{ type: "text", text }] }));
  const transport = new StreamableHTTPServerTransport({
    sessionIdGenerator: randomUUID,
    onsessioninitialized: (id) => sessions.set(id, transport),
  });
  await server.connect(transport);
  return transport;
}

createServer(async (request, response) => {
  const chunks = [];
  for await (const chunk of request) chunks.push(chunk);
  const transport = sessions.get(request.headers["mcp-session-id"]) ?? (await newSession());
  // Given a parsed body, the SDK skips its slower way of reading one.
  await transport.handleRequest(request, response, JSON.parse(Buffer.concat(chunks)));
}).listen(Number(process.argv[2]), "127.0.0.1");
