"use strict";
// The conversation. All that the server says enters the page as text, or through markdown.js.

const $ = (id) => document.getElementById(id);
const log = $("log");
const fields = [...$("settings").querySelectorAll("[name]")];

// Each is {question, images, answer, reasoning, status}, and has two children of the log.
let turns = [];
let models = [];
let running = null;
// The data URLs of the images that will go with the next question.
let attached = [];

// Storage. A tab has a chat of its own, and a new tab starts with the settings last changed.
// The API key is in neither. A browser may refuse storage, and the page then works without it.

function store(area, name, value) {
  try {
    window[area].setItem(`tare.${name}`, JSON.stringify(value));
  } catch (error) {
    if (error.name === "QuotaExceededError") complain("The chat is too long to survive a reload.");
  }
}

function stored(area, name) {
  try {
    return JSON.parse(window[area].getItem(`tare.${name}`));
  } catch {
    return null;
  }
}

const settings = () => Object.fromEntries(fields.map(({name, value}) => [name, value]));
const saved = stored("sessionStorage", "chat") ?? {settings: stored("localStorage", "settings")};

function save() {
  const model = $("model").value || saved.model;
  store("sessionStorage", "chat", {turns, model, settings: settings(), draft: $("prompt").value});
}

function restore() {
  for (const field of fields) field.value = saved.settings?.[field.name] ?? "";
  $("prompt").value = saved.draft ?? "";
  for (const turn of saved.turns ?? []) addTurn(turn);
}

// The server

async function ask(path, options = {}) {
  const headers = {"Content-Type": "application/json"};
  if ($("key").value) headers.Authorization = `Bearer ${$("key").value}`;
  const response = await fetch(path, {headers, ...options});
  $("login").hidden = response.status !== 401;
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `the server answers with status ${response.status}`);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = "", read; !(read = await reader.read()).done;) {
    const events = (held + read.value).split("\n\n");
    held = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("the connection was lost");
}

async function listModels() {
  const {data} = await (await ask("v1/models")).json();
  models = data.filter(({task}) => (task ?? "generate") === "generate");
  if (!models.length) throw new Error("None of this server's models generates text.");
  const chosen = $("model").value || saved.model;
  $("model").replaceChildren(...models.map(({id}) => new Option(id, id, false, id === chosen)));
  Object.assign($("model"), {hidden: false, disabled: models.length === 1});
  describeModel();
  $("chat").hidden = false;
  $("prompt").focus();
  log.scrollTop = log.scrollHeight;
}

function contentOf({question, images}) {
  if (!images?.length) return question;
  const parts = images.map((url) => ({type: "image_url", image_url: {url}}));
  return [...parts, {type: "text", text: question}];
}

function request() {
  const {system, ...numbers} = settings();
  const messages = turns.flatMap((turn) =>
    [{role: "user", content: contentOf(turn)}, {role: "assistant", content: turn.answer}]);
  messages.pop();
  if (system.trim()) messages.unshift({role: "system", content: system});
  const body = {model: $("model").value, messages, stream: true, return_token_ids: true};
  for (const [name, value] of Object.entries(numbers)) if (value) body[name] = Number(value);
  return JSON.stringify(body);
}

async function stream(turn, draw, signal) {
  const response = await ask("v1/chat/completions", {method: "POST", body: request(), signal});
  let tokens = 0, first = null, frame = null;
  for await (const {choices: [{delta, token_ids, finish_reason}]} of chunksOf(response)) {
    turn.reasoning += delta.reasoning ?? "";
    turn.answer += delta.content ?? "";
    tokens += token_ids?.length ?? 0;
    if (tokens) first ??= {tokens, time: performance.now()};
    const seconds = (performance.now() - first?.time) / 1000;
    const rate = seconds > 0 ? (tokens - first.tokens) / seconds : 0;
    turn.status = `${tokens} tokens` + (finish_reason === "length" ? " (the limit)" : "") +
      (rate ? `, ${rate.toFixed(1)} tokens/s` : "");
    // Once a frame, however fast the chunks come.
    frame ??= requestAnimationFrame(() => {
      frame = null;
      draw();
    });
  }
}

// The view

function complain(text) {
  Object.assign($("error"), {textContent: text, hidden: !text});
}

const handling = (action) => async (event) => {
  event?.preventDefault();
  complain("");
  try {
    await action(event);
  } catch (error) {
    complain(error.message);
  }
};

function describeModel() {
  const {weight_bytes: held, dense_bytes: dense, input_modalities: takes} =
    models[$("model").selectedIndex];
  $("attach").hidden = !takes?.includes("image");
  const size = (bytes) =>
    bytes < 1e9 ? `${(bytes / 1e6).toFixed(1)} MB` : `${(bytes / 1e9).toFixed(2)} GB`;
  const spared = Math.max(dense - held, 0);
  $("memory").textContent = !dense ? "" : `Weights take ${size(held)}: ` +
    `${size(spared)} (${(100 * spared / dense).toFixed(1)}%) of memory saved`;
}

const picture = (src) => element("img", [], {src, alt: "An attached image"});

function setAttached(images) {
  attached = images;
  $("attached").replaceChildren(...images.map((url, at) => element("button", [picture(url)], {
    ariaLabel: "Remove image",
    title: "Remove",
    onclick: () => setAttached(images.filter((_, index) => index !== at)),
  })));
}

function showSettings(isShown) {
  $("settings").hidden = !isShown;
  $("configure").setAttribute("aria-expanded", isShown);
}

async function copy(text, button) {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else {
    // Browsers keep that interface from a page that another machine serves without TLS.
    const holder = document.body.appendChild(element("textarea", [], {value: text}));
    holder.select();
    document.execCommand("copy");
    holder.remove();
  }
  button.textContent = "Copied";
  setTimeout(() => button.textContent = "Copy", 1500);
}

// Nodes that have not changed stay, so that a reader can select and scroll them during an answer.
function update(parent, nodes) {
  let old = parent.firstChild, kept = 0;
  for (; old && old.isEqualNode(nodes[kept] ?? null); kept++) old = old.nextSibling;
  while (old?.nextSibling) old.nextSibling.remove();
  old?.remove();
  for (const node of nodes.slice(kept)) parent.append(node);
}

// Returns the function that draws the turn again.
function addTurn(turn) {
  const reasoning = element("p"), status = element("small");
  const thinking = element("details", [element("summary", ["Reasoning"]), reasoning]);
  const answer = element("div", [], {className: "answer", dir: "auto"});
  const copyAnswer = handling(({target}) => copy(turn.answer, target));
  const bar = element("div", [
    status,
    element("button", ["Copy"], {ariaLabel: "Copy answer", onclick: copyAnswer}),
    element("button", ["Retry"], {className: "retry", onclick: handling(retry)}),
  ], {className: "bar"});

  function draw() {
    const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
    [reasoning.textContent, status.textContent] = [turn.reasoning, turn.status];
    thinking.hidden = !turn.reasoning;
    update(answer, renderMarkdown(turn.answer));
    if (follows) log.scrollTop = log.scrollHeight;
  }

  turns.push(turn);
  const asked = [...(turn.images ?? []).map(picture), turn.question];
  log.append(element("p", asked, {className: "user", dir: "auto"}),
             element("div", [thinking, answer, bar], {className: "assistant"}));
  draw();
  log.scrollTop = log.scrollHeight;
  return draw;
}

function removeTurn() {
  log.lastChild.remove();
  log.lastChild.remove();
  return turns.pop();
}

// Actions

function setRunning(controller) {
  running = controller;
  $("send").textContent = running ? "Stop" : "Send";
  log.setAttribute("aria-busy", Boolean(running));
}

// If nothing comes of the question, its turn is removed and `undo` is called.
async function converse({question, images}, undo) {
  const turn = {question, images, answer: "", reasoning: "", status: ""};
  const draw = addTurn(turn);
  setRunning(new AbortController());
  try {
    await stream(turn, draw, running.signal);
  } catch (error) {
    if (turn.answer || turn.reasoning) {
      turn.status += " (interrupted)";
    } else if (turns.at(-1) === turn) {
      removeTurn();
      undo();
    }
    if (error.name !== "AbortError") throw error;
  } finally {
    setRunning(null);
    draw();
    save();
  }
}

function settingsAreValid() {
  if (!$("settings").checkValidity()) showSettings(true);
  return $("settings").reportValidity();
}

async function send() {
  const question = $("prompt").value, images = attached;
  if (!(question.trim() || images.length) || !settingsAreValid()) return;
  $("prompt").value = "";
  setAttached([]);
  await converse({question, images}, () => {
    $("prompt").value ||= question;
    setAttached([...images, ...attached]);
  });
}

async function attach(files) {
  if ($("attach").hidden) throw new Error("This model takes no images.");
  for (const file of [...files]) {
    if (!$("files").accept.split(",").includes(file.type)) {
      throw new Error(`${file.name} is not an image in PNG, JPEG, WebP, GIF or BMP.`);
    }
    const url = await new Promise((resolve, reject) => {
      const reader = new FileReader();
      reader.onload = () => resolve(reader.result);
      reader.onerror = () => reject(reader.error);
      reader.readAsDataURL(file);
    });
    setAttached([...attached, url]);
  }
}

async function retry() {
  if (!settingsAreValid()) return;
  const last = removeTurn();
  await converse(last, () => addTurn(last));
}

$("login").onsubmit = handling(listModels);
$("chat").onsubmit = handling(() => running ? running.abort() : send());
$("model").onchange = describeModel;
$("attach").onclick = () => $("files").click();
$("files").onchange = handling(({target}) => attach(target.files).finally(() => target.value = ""));
document.ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};
document.ondrop = document.onpaste = (event) => {
  const data = event.dataTransfer ?? event.clipboardData;
  // Text that is copied from a spreadsheet comes with a picture of itself.
  if (!data.files.length || event.clipboardData?.types.includes("text/plain")) return;
  handling(() => attach(data.files))(event);
};
$("configure").onclick = () => showSettings($("settings").hidden);
$("settings").oninput = () => store("localStorage", "settings", settings());
$("settings").onreset = () => store("localStorage", "settings", {});
$("clear").onclick = handling(() => {
  running?.abort();
  turns = [];
  setAttached([]);
  log.replaceChildren();
  save();
  $("prompt").focus();
});
log.onclick = ({target}) => {
  if (!target.matches(".copy-code")) return;
  handling(() => copy(target.closest("figure").querySelector("code").textContent, target))();
};
$("prompt").onkeydown = (event) => {
  // A touch screen's keyboard has no Shift-Enter, so there Enter starts a line.
  const breaksLine = event.shiftKey || matchMedia("(pointer: coarse)").matches;
  if (event.key !== "Enter" || event.isComposing || breaksLine) return;
  event.preventDefault();
  if (!running) $("chat").requestSubmit();
};
// This comes before a reload, and before a phone sets the tab aside.
document.onvisibilitychange = save;

handling(() => {
  restore();
  return listModels();
})();
