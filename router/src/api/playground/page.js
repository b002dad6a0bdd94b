// The playground's script: a chat client for /v1/chat/completions.
// Whatever the model or the server says becomes text nodes, and is never parsed as HTML.
const byId = (id) => document.getElementById(id);
const chat = byId("chat");
const form = byId("form");
const input = byId("input");
let history = [];
// The AbortController of the request under way, if there is one.
let running = null;

function request(messages, signal) {
  const system = byId("system").value;
  const temperature = byId("temperature").value;
  const maxTokens = byId("max-tokens").value;
  const thinking = byId("thinking").value;
  const key = byId("key").value;
  return fetch("v1/chat/completions", {
    method: "POST",
    signal,
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
    body: JSON.stringify({
      messages: system ? [{ role: "system", content: system }, ...messages] : messages,
      temperature: temperature ? Number(temperature) : null,
      max_tokens: maxTokens ? Number(maxTokens) : null,
      thinking: thinking ? { type: thinking } : null,
      stream: true,
      // The log-probabilities count the tokens: a chunk need not be one token, and a stopped answer gets no usage.
      logprobs: true,
    }),
  });
}

// Yields each choice of a streamed response, from its server-sent events.
async function* streamChoices(response) {
  if (!response.ok) {
    if (response.status === 401) byId("settings").open = true;
    const body = await response.json().catch(() => null);
    throw new Error(body?.error?.message ?? `The server answered ${response.status}`);
  }
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  while (true) {
    const { done, value } = await reader.read();
    if (done) throw new Error("The connection closed before the answer ended");
    const lines = (partialLine + value).split("\n");
    partialLine = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield* chunk.choices;
    }
  }
}

function describeTiming({ sent, first, last, tokens }) {
  if (!tokens) return [];
  const figures = [`First token in ${Math.round(first - sent)} ms`, `${tokens} ${tokens > 1 ? "tokens" : "token"}`];
  if (last > first) figures.push(`${((1000 * (tokens - 1)) / (last - first)).toFixed(1)} tokens/s`);
  return figures;
}

// Applies a change to the chat, which stays scrolled to its end unless the reader has scrolled away.
function update(change) {
  const isAtEnd = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 40;
  change();
  if (isAtEnd) chat.scrollTop = chat.scrollHeight;
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

async function ask(question) {
  const view = byId("answer").content.firstElementChild.cloneNode(true);
  const thoughts = view.querySelector(".thoughts");
  const reasoning = new MarkdownView(view.querySelector(".reasoning"));
  const content = new MarkdownView(view.querySelector(".content"));
  const error = view.querySelector(".error");
  const figures = view.querySelector(".figures");
  chat.append(Object.assign(document.createElement("p"), { className: "user", textContent: question }), view);
  chat.scrollTop = chat.scrollHeight;

  // "New chat" replaces `history`, and this answer must not then be added to the new one.
  const conversation = history;
  const turn = { role: "user", content: question };
  const timing = { sent: performance.now(), tokens: 0 };
  const notes = [];
  const pendingDeltas = [];
  // The reasoning folds away when the answer starts, unless the reader has opened or closed it.
  let foldsItself = true;
  thoughts.querySelector("summary").addEventListener("click", () => (foldsItself = false));
  const show = () =>
    update(() => {
      const deltas = pendingDeltas.splice(0);
      const thought = deltas.map((delta) => delta.reasoning_content ?? "").join("");
      reasoning.append(thought);
      content.append(deltas.map((delta) => delta.content ?? "").join(""));
      thoughts.hidden = !reasoning.text.trim();
      if (foldsItself) thoughts.open = !content.text.trim();
      figures.textContent = [...describeTiming(timing), ...notes].join(" · ");
    });
  setRunning(new AbortController());
  try {
    for await (const choice of streamChoices(await request([...conversation, turn], running.signal))) {
      if (!choice.logprobs) continue;
      timing.last = performance.now();
      timing.first ??= timing.last;
      timing.tokens += choice.logprobs.content.length;
      if (choice.finish_reason === "length") notes.push("Reached the token limit");
      pendingDeltas.push(choice.delta);
      // Text is shown once a frame: laying out a long answer for each token would freeze the page, Stop included.
      if (pendingDeltas.length === 1) requestAnimationFrame(show);
    }
  } catch (failure) {
    if (failure.name === "AbortError") notes.push("Stopped");
    else update(() => Object.assign(error, { hidden: false, textContent: failure.message }));
  }
  show();
  if (timing.tokens) conversation.push(turn, { role: "assistant", content: content.text });
  else if (conversation === history) input.value ||= question;
  setRunning(null);
  input.focus();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (running || !input.value.trim()) return;
  ask(input.value);
  input.value = "";
});
input.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});
// A browser cannot point at a wrong setting while it is folded away.
form.addEventListener("invalid", () => (byId("settings").open = true), true);
byId("stop").addEventListener("click", () => running?.abort());
byId("clear").addEventListener("click", () => {
  running?.abort();
  history = [];
  chat.replaceChildren();
});

const models = await (await fetch("v1/models")).json();
byId("model").textContent = models.data[0].id;
