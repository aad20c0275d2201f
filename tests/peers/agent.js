// An agent on the A2A project's JavaScript SDK. Usage: node agent.js JSONRPC|HTTP+JSON
// It prints its URL, then does what each message says: "ask", "wait", or else echo in two chunks.
import { AgentCard, Task, TaskArtifactUpdateEvent, TaskStatusUpdateEvent } from "@a2a-js/sdk";
import { AgentEvent, DefaultRequestHandler, InMemoryTaskStore } from "@a2a-js/sdk/server";
import {
  agentCardHandler,
  jsonRpcHandler,
  restHandler,
  UserBuilder,
} from "@a2a-js/sdk/server/express";
import express from "express";

const waiting = new Map();

const executor = {
  async execute({ taskId, contextId, task, userMessage }, bus) {
    const ids = { taskId, contextId };
    const become = (state, message) =>
      bus.publish(
        AgentEvent.statusUpdate(
          TaskStatusUpdateEvent.fromJSON({ ...ids, status: { state: `TASK_STATE_${state}`, message } }),
        ),
      );
    const write = (text, last) => {
      const artifact = { artifactId: "answer", parts: [{ text }] };
      const update = { ...ids, artifact, append: last, lastChunk: last };
      bus.publish(AgentEvent.artifactUpdate(TaskArtifactUpdateEvent.fromJSON(update)));
    };
    const text = userMessage.parts[0].content.value;
    const fresh = { id: taskId, contextId, status: { state: "TASK_STATE_SUBMITTED" } };
    bus.publish(AgentEvent.task(task ?? Task.fromJSON(fresh)));
    become("WORKING");
    if (text === "ask") {
      const parts = [{ text: "which one?" }];
      become("INPUT_REQUIRED", { messageId: crypto.randomUUID(), role: "ROLE_AGENT", parts });
    } else if (text === "wait") {
      await new Promise((resolve) => waiting.set(taskId, resolve));
      console.log("cancelled");
      become("CANCELED");
    } else {
      write(task ? "resumed: " : "heard: ", false);
      write(text, true);
      become("COMPLETED");
    }
    bus.finished();
  },
  async cancelTask(taskId) {
    waiting.get(taskId)?.();
  },
};

const protocolBinding = process.argv[2];
const app = express();
const server = app.listen(0, "127.0.0.1", () => {
  const { port } = server.address();
  const card = AgentCard.fromJSON({
    name: "JavaScript agent",
    description: "Echoes what it is sent.",
    version: "1.0.0",
    // As most examples do, it calls itself localhost.
    supportedInterfaces: [
      { url: `http://localhost:${port}/a2a`, protocolBinding, protocolVersion: "1.0" },
    ],
    capabilities: { streaming: true },
    defaultInputModes: ["text/plain"],
    defaultOutputModes: ["text/plain"],
    skills: [{ id: "echo", name: "Echo", description: "Echoes.", tags: ["test"] }],
  });
  const requestHandler = new DefaultRequestHandler(card, new InMemoryTaskStore(), executor);
  const handler = protocolBinding === "JSONRPC" ? jsonRpcHandler : restHandler;
  app.use("/.well-known/agent-card.json", agentCardHandler({ agentCardProvider: requestHandler }));
  app.use("/a2a", handler({ requestHandler, userBuilder: UserBuilder.noAuthentication }));
  console.log(`http://127.0.0.1:${port}`);
});
