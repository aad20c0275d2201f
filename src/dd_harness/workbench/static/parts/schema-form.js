// The fields of a JSON Schema's object, and the document that they were filled in to make.
import { Problem } from "../api.js";
import { lines, words } from "../format.js";
import { html, useState } from "../view.js";
import { Field } from "./forms.js";

const SHORT_TEXT = 256;
const PAIR = [{ label: "Name" }, { label: "Text", wide: true, rows: "1" }];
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

const labelOf = (key, schema) => schema.title ?? words(key);

/** The columns of a list of objects that hold nothing but text, such as creators. */
function columnsOf({ type, items }, root) {
  if (type !== "array" || !items) return [];
  const columns = Object.entries(plainly(items, root).properties ?? {}).map(([key, given]) => {
    const schema = plainly(given, root);
    return { key, label: labelOf(key, schema), text: [schema.type].flat().includes("string") };
  });
  return columns.every(({ text }) => text) ? columns : [];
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
      const columns = columnsOf(schema, root);
      return {
        key,
        schema,
        columns,
        label: labelOf(key, schema),
        kind: columns.length ? "rows" : kindOf(schema),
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

function Rows({ label, name, hint, columns }) {
  const [rows, setRows] = useState(1);
  return html`
    <fieldset class="stack pairs">
      <legend>${label}</legend>
      ${Array.from(
        { length: rows },
        (_, row) => html`
          <div class="inline">
            ${columns.map(
              ({ label, wide, rows }, column) => html`
                <${Field} label=${label} wide=${wide} rows=${rows} name="${name}-${row}-${column}" />
              `,
            )}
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

/** A row that is partly filled in is sent as it is, for the harness to refuse, and not dropped. */
function rowsIn(values, name, columns) {
  const rows = [];
  for (let row = 0; `${name}-${row}-0` in values; row++) {
    rows.push(columns.map((_, column) => values[`${name}-${row}-${column}`]));
  }
  return rows.filter((cells) => cells.some((cell) => cell.trim()));
}

function mapIn(values, name, label) {
  const map = new Map();
  for (const [typed, text] of rowsIn(values, name, PAIR)) {
    const key = typed.trim();
    if (map.has(key)) {
      const detail = `Two are named "${key}". Give each a name of its own.`;
      throw new Problem(400, { title: `${label} has a name twice`, detail });
    }
    map.set(key, text);
  }
  return Object.fromEntries(map);
}

const listIn = (values, name, columns) =>
  rowsIn(values, name, columns).map((cells) =>
    Object.fromEntries(columns.map(({ key }, n) => [key, cells[n]]).filter(([, cell]) => cell)),
  );

export const SchemaFields = ({ schema }) =>
  fieldsOf(schema).map(({ label, kind, required, schema, columns }, position) => {
    if (kind === "fixed") return null;
    if (kind === "pairs" || kind === "rows") {
      return html`
        <${Rows}
          label=${label}
          name="field-${position}"
          hint=${schema.description}
          columns=${kind === "pairs" ? PAIR : columns}
        />
      `;
    }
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
  const entries = fieldsOf(root).flatMap((field, position) => {
    const { key, label, kind, required, schema, columns } = field;
    const name = `field-${position}`;
    if (kind === "fixed") return [[key, schema.const]];
    if (kind === "pairs" || kind === "rows") {
      const value = kind === "pairs" ? mapIn(values, name, label) : listIn(values, name, columns);
      return Object.keys(value).length || required ? [[key, value]] : [];
    }
    const text = values[name];
    try {
      const value = text === "" ? undefined : KINDS[kind][1](text, schema);
      return value === undefined ? [] : key === null ? Object.entries(value) : [[key, value]];
    } catch (error) {
      throw new Problem(400, { title: `${label} is not JSON`, detail: error.message });
    }
  });
  return Object.fromEntries(entries);
}
