// A client on the A2A project's JavaScript SDK. Usage: node client.js BASE_URL JSONRPC|HTTP+JSON
// It sends, streams, resumes and cancels, and prints what it saw as JSON.
import { ListTasksRequest, SendMessageRequest, StreamResponse, Task } from "@a2a-js/sdk";
import { ClientFactory, ClientFactoryOptions } from "@a2a-js/sdk/client";

const [url, binding] = process.argv.slice(2);
const options = ClientFactoryOptions.createFrom(ClientFactoryOptions.default, {
  preferredTransports: [binding],
});
const client = await new ClientFactory(options).createFromUrl(url);

const saying = (text, ids = {}, configuration = {}) =>
  SendMessageRequest.fromJSON({
    message: { messageId: crypto.randomUUID(), role: "ROLE_USER", parts: [{ text }], ...ids },
    configuration,
  });
const texts = (holders) => holders.flatMap((h) => h.parts.map((part) => part.text)).join("");
const outline = (task) => {
  const { status, artifacts = [] } = Task.toJSON(task);
  return [status.state, texts(status.message ? [status.message] : artifacts)];
};

const sent = await client.sendMessage(saying("hello"));
const chunks = [];
for await (const event of client.sendMessageStream(saying("chunks"))) {
  const { artifactUpdate } = StreamResponse.toJSON(event);
  if (artifactUpdate) chunks.push(texts([artifactUpdate.artifact]));
}
const asked = await client.sendMessage(saying("ask"));
const ids = { taskId: asked.id, contextId: asked.contextId };
const resumed = await client.sendMessage(saying("the first", ids));
const waiting = await client.sendMessage(saying("wait", {}, { returnImmediately: true }));
const listed = await client.listTasks(ListTasksRequest.fromJSON({ contextId: sent.contextId }));

console.log(
  JSON.stringify({
    transport: client.transport.protocolName,
    sent: outline(sent),
    got: outline(await client.getTask({ id: sent.id })),
    listed: listed.tasks.map((task) => task.id === sent.id),
    chunks,
    asked: outline(asked),
    resumed: [resumed.id === asked.id, ...outline(resumed)],
    cancelled: outline(await client.cancelTask({ id: waiting.id }))[0],
    missing: await client.getTask({ id: "none" }).catch((error) => error.name),
  }),
);
