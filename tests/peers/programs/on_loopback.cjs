// Preloaded into a server that would listen on every interface: it gets a free port on loopback.

const { Server } = require("node:net");

const listen = Server.prototype.listen;
Server.prototype.listen = function () {
  return listen.call(this, 0, "127.0.0.1", () =>
    console.error(`serving at http://127.0.0.1:${this.address().port}/mcp`),
  );
};
