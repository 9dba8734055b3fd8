// Calls the server's routes, and turns every failure into a message that the page can show.
const WRONG_KEY = "The server refused this API key. Check it and enter it again.";
const NO_KEY = "This server needs an API key. Enter it below.";
const UNREACHABLE = "The server can't be reached. Check that kogtune serve is running, then try again.";
const BROKEN = "The connection to the server was lost.";

export class ApiError extends Error {
  constructor(message, code = null) {
    super(message);
    this.code = code;
  }
}

function headersFor(key) {
  try {
    return new Headers({ "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) });
  } catch {
    throw new ApiError(WRONG_KEY, "invalid_api_key"); // the key has characters that no header can carry
  }
}

async function call(path, key, options = {}) {
  const response = await fetch(path, { ...options, headers: headersFor(key) }).catch(() => {
    throw new ApiError(UNREACHABLE);
  });
  if (response.ok) return response;
  if (response.status === 401) throw new ApiError(key ? WRONG_KEY : NO_KEY, "invalid_api_key");
  const body = await response.json().catch(() => null); // a proxy's errors aren't JSON
  const status = `${response.status} ${response.statusText}`.trim();
  throw new ApiError(body?.error?.message ?? `The server answered with an error: ${status}.`, body?.error?.code);
}

export async function fetchModel(key) {
  const response = await call("v1/models", key);
  const model = (await response.json().catch(() => null))?.data?.[0];
  if (!model) throw new ApiError(UNREACHABLE);
  return model;
}

// Starts a chat request. The promise resolves once the first text arrives, to an iterator over the reply's chunks.
export async function openChat(body, key, signal) {
  const streaming = { stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
  const options = { method: "POST", body: JSON.stringify({ ...body, ...streaming }), signal };
  return chunksOf(await call("v1/chat/completions", key, options));
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError(BROKEN); // a complete stream ends with [DONE]
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((text) => text.startsWith("data: "))) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error.message, chunk.error.code);
      yield chunk;
    }
  }
}
