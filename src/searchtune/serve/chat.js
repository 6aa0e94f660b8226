// The chat page. Model and document text is inserted only as text nodes, never as HTML.
import { keyInput, readChunks, sendRequest } from "./client.js";

const REGENERATION_TEMPERATURE = 0.7; // the server's default of 0 would repeat the answer
const [chat, form, questionInput, sendButton, stopButton] = ["chat", "form", "question", "send", "stop"].map((id) =>
  document.getElementById(id),
);
let messages = [];
let abortController = null;

function appendElement(parent, tag, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

function isScrolledToEnd() {
  return chat.scrollHeight - chat.scrollTop - chat.clientHeight < 80;
}

async function showPassage(path) {
  const passageText = document.getElementById("passage-text");
  try {
    passageText.textContent = await (await sendRequest(path)).text();
  } catch (error) {
    passageText.textContent = error.message;
  }
  document.getElementById("passage").showModal();
}

/** Return a link to `source`, or null if it has neither an HTTP URL nor a passage on this server. */
function createSourceLink(source, text) {
  const url = URL.parse(source.link ?? "");
  if (!["http:", "https:"].includes(url?.protocol)) return null;
  const link = document.createElement("a");
  Object.assign(link, { href: url.href, target: "_blank", rel: "noopener noreferrer", title: source.title });
  const isPassage = source.link !== source.url;
  link.textContent = text ?? (isPassage ? "open" : url.host);
  if (isPassage) {
    const path = `v1/passages${url.search}`; // relative, since a proxy may add a path prefix
    link.href = path;
    link.addEventListener("click", (event) => {
      event.preventDefault(); // a navigation would not send the API key
      showPassage(path);
    });
  }
  return link;
}

function renderSource(steps, source) {
  const details = appendElement(steps, "details", "source");
  const summary = appendElement(details, "summary", "", `[${source.number}] ${source.title || source.id}`);
  summary.append(createSourceLink(source) ?? "");
  appendElement(details, "p", "excerpt", source.text);
  return details;
}

/** Link the numbers in markers such as [1] and [1, 2] to their sources. */
function linkCitations(answer, sources) {
  const citedSources = new Map(sources.filter((source) => source.cited).map((source) => [`${source.number}`, source]));
  const linkNumber = (text) => (citedSources.has(text) && createSourceLink(citedSources.get(text), text)) || text;
  const parts = answer.textContent.split(/(\[\d+(?:, ?\d+)*\])/);
  answer.replaceChildren(...parts.flatMap((part, index) => (index % 2 ? part.split(/(\d+)/).map(linkNumber) : part)));
}

function renderFeedback(actions, completionId) {
  const feedback = document.getElementById("feedback").content.firstElementChild.cloneNode(true);
  const [commentForm, commentInput, status] = ["form", "input", "p"].map((tag) => feedback.querySelector(tag));
  const ratingButtons = feedback.querySelectorAll("[aria-pressed]");
  let savedRating;

  async function saveFeedback(rating, confirmation) {
    try {
      await sendRequest("v1/feedback", { id: completionId, rating, comment: commentInput.value });
    } catch (error) {
      status.className = "note";
      status.textContent = `Feedback was not saved. ${error.message}`;
      return;
    }
    savedRating = rating;
    for (const button of ratingButtons) button.ariaPressed = `${button.value === rating}`;
    commentForm.hidden = false;
    status.className = "";
    status.textContent = confirmation;
    status.scrollIntoView({ block: "nearest" });
  }

  for (const button of ratingButtons) button.addEventListener("click", () => saveFeedback(button.value, "Rating saved."));
  commentForm.addEventListener("submit", (event) => {
    event.preventDefault();
    saveFeedback(savedRating, "Comment saved.");
  });
  actions.append(feedback);
}

/** Render the reply to `request` in `turn`, and return its final chunk and its text. */
async function streamReply(request, turn, signal) {
  const steps = appendElement(turn, "div", "steps");
  const answer = appendElement(turn, "p", "answer");
  const sourceElements = new Map();
  let finalChunk;
  for await (const chunk of readChunks(await sendRequest("v1/chat/completions", request, signal))) {
    const { call, found = [] } = chunk.searchtune ?? {};
    const wasScrolledToEnd = isScrolledToEnd();
    answer.append(chunk.choices[0].delta.content ?? "");
    if (call) {
      const values = Object.values(call.arguments).map((value) => JSON.stringify(value));
      appendElement(steps, "p", "call", `${call.name} ${values.join(", ")}`);
    }
    for (const source of found) sourceElements.set(source.number, renderSource(steps, source));
    if (wasScrolledToEnd) chat.scrollTop = chat.scrollHeight;
    finalChunk = chunk;
  }
  const { sources, failures, stop_reason: stopReason } = finalChunk.searchtune;
  for (const source of sources) {
    (sourceElements.get(source.number) ?? renderSource(steps, source)).classList.toggle("cited", source.cited);
  }
  linkCitations(answer, sources);
  if (failures) appendElement(turn, "p", "note", `Searches that failed: ${failures}.`);
  if (stopReason !== "answered") {
    throw new Error(`The answer is incomplete: it reached the model's ${stopReason.replace("_", " ")}.`);
  }
  return { finalChunk, text: answer.textContent };
}

function setBusy(turn, isBusy) {
  abortController = isBusy ? new AbortController() : null;
  sendButton.disabled = isBusy;
  stopButton.hidden = !isBusy;
  turn.ariaBusy = `${isBusy}`;
}

function renderActions(turn, requestMessages, finalChunk) {
  const wasScrolledToEnd = isScrolledToEnd();
  const actions = appendElement(turn, "div", "actions");
  chat.querySelector(".regenerate")?.remove(); // only the last reply can be replaced in the history
  appendElement(actions, "button", "regenerate", "Regenerate").addEventListener("click", () =>
    askQuestion(requestMessages, REGENERATION_TEMPERATURE),
  );
  if (finalChunk.searchtune.accepts_feedback) renderFeedback(actions, finalChunk.id);
  if (wasScrolledToEnd) chat.scrollTop = chat.scrollHeight;
}

async function askQuestion(requestMessages, temperature) {
  if (abortController) return;
  const question = requestMessages.at(-1).content;
  const failedTurn = chat.querySelector(".failed:last-child");
  if (failedTurn?.firstChild.textContent === question) failedTurn.remove();
  const turn = appendElement(chat, "section", "turn");
  appendElement(turn, "p", "question", question).scrollIntoView();
  setBusy(turn, true);
  const { signal } = abortController;
  try {
    const { finalChunk, text } = await streamReply({ messages: requestMessages, stream: true, temperature }, turn, signal);
    messages = [...requestMessages, { role: "assistant", content: text }];
    renderActions(turn, requestMessages, finalChunk);
  } catch (error) {
    turn.classList.add("failed");
    appendElement(turn, "p", "note", signal.aborted ? "Stopped." : error.message).scrollIntoView();
    const isRegeneration = temperature !== undefined;
    if (turn.isConnected && !isRegeneration) questionInput.value ||= question;
  }
  setBusy(turn, false);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const content = questionInput.value.trim();
  if (abortController || !content) return;
  questionInput.value = "";
  askQuestion([...messages, { role: "user", content }]);
});

for (const input of [questionInput, keyInput]) {
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    questionInput.focus();
    form.requestSubmit();
  });
}

stopButton.addEventListener("click", () => abortController.abort());

document.getElementById("new").addEventListener("click", () => {
  abortController?.abort();
  messages = [];
  chat.replaceChildren();
  questionInput.focus();
});
