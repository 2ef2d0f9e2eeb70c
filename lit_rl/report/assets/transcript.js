// One episode: its messages, and its turns token by token.

const MEASURES = {
  entropy: { label: "Entropy", signed: false, meaning: "how unsure the policy was, in nats" },
  kl: { label: "KL", signed: true, meaning: "log-probability less the reference's" },
  advantage: { label: "Advantage", signed: true, meaning: "what the update pushes up or down" },
};

function shade(value, measure, limit) {
  const hue = MEASURES[measure].signed ? (value < 0 ? "negative" : "positive") : "heat";
  return `rgb(var(--${hue}) / ${(0.6 * Math.min(1, Math.abs(value ?? 0) / limit)).toFixed(2)})`;
}

const asText = (value) => (typeof value === "string" || value == null ? value : JSON.stringify(value));
const labelled = (kind, label, ...content) => el("div", { class: kind }, el("span", { class: "role" }, label), content);

/** A message's tool calls. Those in a prompt come from the user's data, and may have any shape. */
function calls({ tool_calls, invalid_tool_calls }) {
  const text = (call) => (call?.function ? `${call.function.name} ${asText(call.function.arguments) ?? ""}` : asText(call));
  return [
    [tool_calls ?? []].flat().map((call) => labelled("reading", "call", text(call))),
    invalid_tool_calls?.map((call) => labelled("reading bad", "invalid call", call.error)),
  ];
}

function messages(prompt, role) {
  if (!prompt) return [];
  return (typeof prompt === "string" ? [{ role, content: prompt }] : prompt).map((message) =>
    labelled(
      "message",
      [message.role, message.name].filter(Boolean).join(" "),
      message.reasoning_content && el("span", { class: "reasoning" }, asText(message.reasoning_content), "\n"),
      asText(message.content),
      calls(message),
    ),
  );
}

/** Whether each token is part of the turn's reasoning. */
function inReasoning(texts, reasoning) {
  const start = reasoning ? texts.join("").indexOf(reasoning) : -1;
  let end = 0;
  return texts.map((text) => {
    end += text.length;
    return start >= 0 && end > start && end - text.length < start + reasoning.length;
  });
}

/** A sampled turn, and what it was read as where that is more than its text. Older records have no message. */
function action({ tokens, reward, message }, limits) {
  const reasoning = inReasoning(tokens.text, message?.reasoning_content);
  const measures = Object.keys(MEASURES).filter((name) => tokens[name] && limits[name]);
  // A token carries all its colours and the style sheet picks one, so switching rebuilds nothing.
  const spans = tokens.text.map((text, place) => {
    const kinds = ["token", tokens.above_threshold?.[place] && "above", reasoning[place] && "reasoning"];
    const style = measures.map((name) => `--${name}: ${shade(tokens[name][place], name, limits[name])}`).join(";");
    return el("span", { class: kinds.filter(Boolean).join(" "), style }, text.replaceAll("\n", "↵\n"));
  });
  function point(event) {
    const place = spans.indexOf(event.target);
    if (place < 0) return;
    const numbers = [...measures, "reward", "value"].filter((name) => tokens[name]);
    const rows = numbers.map((name) => [el("b", {}, number(tokens[name][place])), ` ${name}`]);
    showTip(event, event.target, [`token ${tokens.id[place]}`, ...rows]);
  }
  const pill = reward != null && el("span", { class: "turn-reward" }, `turn reward ${number(reward)}`);
  return [
    el("div", { class: "action", ...pointing(point) }, spans, pill),
    message?.reasoning_content && [
      reasoning.includes(true) && labelled("reading", "reasoning", `${sum(reasoning)} of ${reasoning.length} tokens, in italics`),
      labelled("reading", "answer", message.content || "none"),
    ],
    calls(message ?? {}),
  ];
}

/** `prompt` is the one above its group, from which an agent's or an environment's own may differ. */
function episodeCard(episode, prompt, limits) {
  const rewards = Object.entries(episode.rewards).map(([name, value]) => `${name} ${number(value)}`);
  const branches = episode.turns.some(({ parent }) => parent != null);
  const context = (parent) => parent != null && (parent < 0 ? ": a new context" : `: continuing turn ${parent}`);
  const turns = episode.turns.map((turn, place) => [
    branches && el("div", { class: turn.parent == null ? "turn note" : "turn note branch" }, `turn ${place}`, context(turn.parent)),
    messages(turn.observation, "environment"),
    action(turn, limits),
  ]);
  const lacking = rewards.length || episode.error ? "unscored" : "no reward"; // as on a demonstration
  const ending = episode.truncated ? "cut off" : episode.stop_reason.replaceAll("_", " ");
  return el(
    "article",
    { class: "episode" },
    el(
      "div",
      { class: "verdict" },
      el("b", {}, episode.reward == null ? lacking : `reward ${number(episode.reward)}`),
      el("span", { class: episode.truncated || episode.error ? "bad" : "" }, ending),
    ),
    rewards.length > 1 && el("div", { class: "note" }, rewards.join(" · ")),
    el(
      "div",
      { class: "turns" },
      asText(episode.prompt) !== asText(prompt) && messages(episode.prompt, "prompt"),
      turns,
      messages(episode.final_observation, "environment"),
      messages(episode.error, "error"),
    ),
  );
}
