// Values as people read them.

export const number = (value) => value.toLocaleString();

export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

export const percent = (rate) => (rate == null ? "not measured" : `${(rate * 100).toFixed(1)}%`);

export function duration(ms) {
  if (ms == null) return "–";
  if (ms >= 120_000) return `${Math.round(ms / 60_000)} min`;
  return ms >= 1000 ? `${(ms / 1000).toFixed(2)} s` : `${ms.toFixed(ms < 10 ? 2 : 0)} ms`;
}

export function size(bytes) {
  if (bytes == null) return "–";
  const power = Math.min(4, Math.floor(Math.log10(Math.max(bytes, 1)) / 3));
  return `${+(bytes / 1000 ** power).toFixed(1)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

const AMOUNT = new Intl.NumberFormat(undefined, {
  maximumFractionDigits: 2,
  maximumSignificantDigits: 4,
  roundingPriority: "morePrecision",
});

/** Amounts by currency. They are never added together. */
export const money = (cost) =>
  Object.entries(cost)
    .map(([currency, amount]) => `${AMOUNT.format(amount)} ${currency}`)
    .join(" + ");

/** Of a report's totals. What was not metered is unknown, and never nought. */
export function cost({ cost, unpriced_runs, unmetered_runs }) {
  if (!cost) return "unknown";
  return money(cost) ? `${unpriced_runs || unmetered_runs ? "at least " : ""}${money(cost)}` : "0";
}

export const tokens = ({ input_tokens: read, output_tokens: written, unmetered_runs }) =>
  read == null
    ? "unknown"
    : `${unmetered_runs ? "at least " : ""}${number(read)} in, ${number(written)} out`;

/** Milliseconds since 1970, with the fraction that Date drops. */
export const instant = (stamp) =>
  Date.parse(stamp) + Number(`0.${stamp.match(/\.\d{3}(\d+)/)?.[1] ?? 0}`);

const MOMENT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

export const moment = (stamp) => MOMENT.format(new Date(stamp));

/** The end of an id: a UUIDv7 begins with the time, and so like its neighbours. */
export const short = (id) => id.slice(-8);

export const words = (slug) => slug.replaceAll(/[-_]/g, " ");

export const sentence = (text) =>
  text ? text[0].toUpperCase() + text.slice(1) + (/[.!?]$/.test(text) ? "" : ".") : "";

export const lines = (text) =>
  text
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);
