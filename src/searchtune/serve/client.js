// The chat page's HTTP client. Every failure becomes an Error whose message tells the user what happened.
export const keyInput = document.getElementById("key");

export async function sendRequest(path, body, signal) {
  const key = keyInput.value.trim();
  const keyBytes = String.fromCharCode(...new TextEncoder().encode(key)); // header values are byte strings
  const headers = { "content-type": "application/json", authorization: `Bearer ${keyBytes}` };
  let response;
  try {
    response = await fetch(path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal });
  } catch {
    throw new Error("The server cannot be reached. Check that it is running, and try again.");
  }
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error;
  if (error?.code === "invalid_api_key") {
    keyInput.hidden = false;
    keyInput.focus();
    keyInput.select();
    throw new Error(`${key ? "The API key is wrong. Correct" : "This server needs its API key. Enter"} it above.`);
  }
  if (error?.message) throw toError(error);
  const status = `${response.status} ${response.statusText}`.trim();
  throw new Error(`The server, or a proxy in front of it, returned HTTP ${status}. Try again later.`);
}

export async function* readChunks(response) {
  if (!response.headers.get("content-type")?.startsWith("text/event-stream")) {
    throw new Error("The response is not a chat stream. If a proxy requires a login, reload this page.");
  }
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the reply was complete. Try again.");
    const events = (buffer + value).split("\n\n");
    buffer = events.pop();
    for (const event of events.filter((event) => event.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw toError(chunk.error);
      yield chunk;
    }
  }
}

function toError({ code, message }) {
  if (code === "context_length_exceeded") {
    return new Error("The conversation exceeds the model's context. Shorten the question, or start a new chat.");
  }
  return new Error(`Error: ${message}`);
}
