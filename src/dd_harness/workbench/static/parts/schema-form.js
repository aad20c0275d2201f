// The fields of a JSON Schema's object, and the document that they were filled in to make.
import { Problem } from "../api.js";
import { lines, words } from "../format.js";
import { html, useState } from "../view.js";
import { Field } from "./forms.js";

const SHORT_TEXT = 256;
const WHOLE = {
  key: null,
  label: "Input",
  kind: "json",
  required: true,
  schema: { type: "object" },
};

/** A schema without its local reference, or its alternative of null. */
function plainly(schema, root, depth = 0) {
  if (typeof schema !== "object" || depth > 8) return {};
  const { $ref, anyOf, ...own } = schema;
  const others = anyOf?.filter((one) => one.type !== "null");
  const meant = $ref?.startsWith("#/")
    ? $ref
        .split("/")
        .slice(1)
        .reduce((place, key) => place?.[key], root)
    : others?.length === 1 && others[0];
  return meant ? { ...plainly(meant, root, depth + 1), ...own } : own;
}

function isMapOfText({ type, properties, additionalProperties, patternProperties = {} }) {
  const values = [additionalProperties, ...Object.values(patternProperties)].filter(Boolean);
  return (
    type === "object" &&
    !properties &&
    values.length > 0 &&
    values.every((one) => one.type === "string")
  );
}

function kindOf(schema) {
  if ("const" in schema) return "fixed";
  if (schema.enum || schema.type === "boolean") return "choice";
  if (schema.type === "string") return "text";
  if (["integer", "number"].includes(schema.type)) return "number";
  if (isMapOfText(schema)) return "pairs";
  return schema.type === "array" && schema.items?.type === "string" ? "lines" : "json";
}

function fieldsOf(root) {
  const { properties, required = [] } = plainly(root, root);
  if (!properties) return [WHOLE];
  return Object.entries(properties)
    .filter(([key]) => key !== "schema_class")
    .map(([key, given]) => {
      const schema = plainly(given, root);
      return {
        key,
        schema,
        label: schema.title ?? words(key),
        kind: kindOf(schema),
        required: required.includes(key),
      };
    });
}

const choices = (schema) => schema.enum ?? [true, false];
const nameOf = (choice) => (typeof choice === "boolean" ? (choice ? "yes" : "no") : String(choice));

// For each kind of field: its attributes, and how to read what was typed.
const KINDS = {
  text: [(s) => ({ rows: s.maxLength <= SHORT_TEXT || s.pattern ? undefined : 2 }), (text) => text],
  number: [
    (s) => ({
      type: "number",
      step: s.type === "integer" ? 1 : "any",
      min: s.minimum,
      max: s.maximum,
    }),
    Number,
  ],
  choice: [
    (s) => ({
      options: {
        "": "–",
        ...Object.fromEntries(choices(s).map((one, n) => [`n${n}`, nameOf(one)])),
      },
    }),
    (text, s) => choices(s)[text.slice(1)],
  ],
  lines: [() => ({ rows: 3, how: "One a line." }), lines],
  json: [
    (s) => ({
      rows: 3,
      class: "mono",
      how: `As JSON${s.type === "object" ? ', such as {"name": "value"}' : ""}.`,
    }),
    (text) => JSON.parse(text),
  ],
};

function Pairs({ label, name, hint }) {
  const [rows, setRows] = useState(1);
  return html`
    <fieldset class="stack pairs">
      <legend>${label}</legend>
      ${Array.from(
        { length: rows },
        (_, row) => html`
          <div class="inline">
            <${Field} label="Name" name="${name}-key-${row}" />
            <${Field} wide label="Text" name="${name}-text-${row}" rows="1" />
          </div>
        `,
      )}
      <div class="row">
        <button type="button" onClick=${() => setRows(rows + 1)}>Add another</button>
        <small class="quiet">${hint}</small>
      </div>
    </fieldset>
  `;
}

/** A text without a name is sent as it is, for the harness to refuse, and not dropped. */
function pairsIn(values, name) {
  const pairs = [];
  for (let row = 0; `${name}-key-${row}` in values; row++) {
    pairs.push([values[`${name}-key-${row}`].trim(), values[`${name}-text-${row}`]]);
  }
  return pairs.filter(([key, text]) => key || text);
}

export const SchemaFields = ({ schema }) =>
  fieldsOf(schema).map(({ label, kind, required, schema }, position) => {
    if (kind === "fixed") return null;
    if (kind === "pairs")
      return html`<${Pairs} label=${label} name="field-${position}" hint=${schema.description} />`;
    const { how, ...attributes } = KINDS[kind][0](schema);
    const hint = [!required && "Optional.", schema.description, how].filter(Boolean).join(" ");
    return html`
      <${Field}
        label=${label}
        name="field-${position}"
        required=${required}
        hint=${hint || undefined}
        ...${attributes}
      />
    `;
  });

export function documentOf(root, values) {
  const entries = fieldsOf(root).flatMap(({ key, label, kind, required, schema }, position) => {
    if (kind === "fixed") return [[key, schema.const]];
    if (kind === "pairs") {
      const pairs = pairsIn(values, `field-${position}`);
      return pairs.length || required ? [[key, Object.fromEntries(pairs)]] : [];
    }
    const text = values[`field-${position}`];
    try {
      const value = text === "" ? undefined : KINDS[kind][1](text, schema);
      return value === undefined ? [] : key === null ? Object.entries(value) : [[key, value]];
    } catch (error) {
      throw new Problem(400, { title: `${label} is not JSON`, detail: error.message });
    }
  });
  return Object.fromEntries(entries);
}
