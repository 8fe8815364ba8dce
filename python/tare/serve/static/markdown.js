"use strict";
// Markdown as chat models write it: most of CommonMark, with GitHub's tables, strikethrough and
// bare links. It builds DOM nodes, so HTML stays text. Any prefix of a text is a text too.
//
// Time is linear in the length. Nesting is bounded, and no pattern that can fail after a long scan
// is tried twice on the same characters.

const MAX_NESTING = 16;
const MAX_COLUMNS = 64;

// Strings among the children become text, and neighbours share a node.
function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  let text = "";
  for (const child of [...children, null]) {
    if (typeof child === "string") {
      text += child;
    } else {
      node.append(...[text, child].filter(Boolean));
      text = "";
    }
  }
  return node;
}

// The blocks of a text, as elements.
function renderMarkdown(text) {
  return blocks(text.split(/\r\n?|\n/), 0);
}

// Blocks

const FENCE = /^\s*(`{3,}(?=[^`]*$)|~{3,})(.*)/s;
const HEADING = /^\s*(#{1,6})(?:\s|$)/;
const UNDERLINE = /^\s*(?:(=+)|-{2,})\s*$/;
const RULE = /^\s*([-*_])(?:\s*\1){2,}\s*$/;
const QUOTE = /^\s*> ?/;
const ITEM = /^\s*(\d{0,9})((?<!\d)[-*+]|(?<=\d)[.)])(?:\s{1,4}|$)/;

const isBlank = (line) => !line.trim();
const columnsOf = (text) => text.replaceAll("\t", "    ").length;
const indentOf = (line) => columnsOf(line.match(/^[ \t]*/)[0]);
const startsBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((kind) => kind.test(line));

function dedent(line, columns) {
  let at = 0;
  while (columns > 0 && (line[at] === " " || line[at] === "\t")) columns -= columnsOf(line[at++]);
  return line.slice(at);
}

// Each reader gives the block that starts at line `at` and the line after it, or else nothing.
function blocks(lines, depth) {
  const containers = depth < MAX_NESTING ? [quote, list] : [];
  const readers = [fence, heading, rule, ...containers, table, paragraph];
  const nodes = [];
  for (let at = 0; at < lines.length;) {
    if (isBlank(lines[at])) {
      at++;
      continue;
    }
    let found;
    for (const read of readers) found ||= read(lines, at, depth);
    nodes.push(found.node);
    at = found.end;
  }
  return nodes;
}

function fence(lines, at) {
  const [, marks, language] = lines[at].match(FENCE) ?? [];
  if (!marks) return null;
  const closes = (line) => line.trimStart().startsWith(marks) && /^(`+|~+)$/.test(line.trim());
  const indent = indentOf(lines[at]), code = [];
  while (++at < lines.length && !closes(lines[at])) code.push(dedent(lines[at], indent));
  const copy = element("button", ["Copy"], {className: "copy-code", ariaLabel: "Copy code"});
  const label = element("small", [language.trim()]);
  const caption = element("figcaption", [label, copy], {className: "bar"});
  const body = element("pre", [element("code", [code.join("\n")])]);
  return {node: element("figure", [caption, body], {dir: "ltr"}), end: at + 1};
}

function heading(lines, at) {
  const [opening, marks] = lines[at].match(HEADING) ?? [];
  if (!marks) return null;
  const text = lines[at].slice(opening.length).trim().replace(/ #+$/, "");
  return {node: element(`h${marks.length}`, inline(text)), end: at + 1};
}

function rule(lines, at) {
  return RULE.test(lines[at]) && {node: element("hr"), end: at + 1};
}

// Whether a line goes on with the paragraph before it, whatever that is nested in.
function continues(lines, at) {
  return !isBlank(lines[at]) && !isBlank(lines[at - 1]) && !FENCE.test(lines[at - 1]) &&
    !startsBlock(lines[at]) && !alignments(lines, at);
}

function quote(lines, at, depth) {
  if (!QUOTE.test(lines[at])) return null;
  const inner = [];
  do inner.push(lines[at++].replace(QUOTE, ""));
  while (at < lines.length && (QUOTE.test(lines[at]) || continues(lines, at)));
  return {node: element("blockquote", blocks(inner, depth + 1)), end: at};
}

function list(lines, at, depth) {
  const [, start, kind] = lines[at].match(ITEM) ?? [];
  if (!kind) return null;
  const node = start ? element("ol", [], {start}) : element("ul");
  for (let item; (item = lines[at]?.match(ITEM))?.[2] === kind && !RULE.test(lines[at]);) {
    // Models indent by two spaces under "1.", where CommonMark wants three.
    const least = indentOf(lines[at]) + 2, width = columnsOf(item[0]);
    const belongs = (line) => isBlank(line) || indentOf(line) >= least || continues(lines, at);
    const inner = [lines[at].slice(item[0].length)];
    while (++at < lines.length && belongs(lines[at])) inner.push(dedent(lines[at], width));
    node.append(element("li", blocks(inner, depth + 1)));
  }
  return {node, end: at};
}

function cells(line) {
  const row = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return row.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

// Each column's, if a table starts at this line.
function alignments(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return null;
  const rules = cells(lines[at + 1]);
  const isTable = rules.length <= MAX_COLUMNS && rules.length === cells(lines[at]).length &&
    rules.every((cell) => /^:?-+:?$/.test(cell));
  const sides = [{}, {align: "left"}, {align: "right"}, {align: "center"}];
  return isTable && rules.map((cell) => sides[cell.startsWith(":") + 2 * cell.endsWith(":")]);
}

function table(lines, at) {
  const columns = alignments(lines, at);
  if (!columns) return null;
  const row = (tag, line) => element("tr", cells(line).slice(0, columns.length).map(
    (cell, column) => element(tag, inline(cell), columns[column])));
  const head = element("thead", [row("th", lines[at])]), body = element("tbody");
  for (at += 2; lines[at]?.includes("|") && !startsBlock(lines[at]); at++) {
    body.append(row("td", lines[at]));
  }
  return {node: element("div", [element("table", [head, body])], {className: "table"}), end: at};
}

function paragraph(lines, at) {
  const own = [];
  do own.push(lines[at++].trim());
  while (at < lines.length && continues(lines, at) && !UNDERLINE.test(lines[at]));
  const content = inline(own.join("\n")), underline = lines[at]?.match(UNDERLINE);
  if (underline) return {node: element(underline[1] ? "h1" : "h2", content), end: at + 1};
  return {node: element("p", content), end: at};
}

// Text within a block

const MARKUP =
  /\\[!-/:-@[-`{-~]|`+|\*+|_+|~+|!?\[|\]|<br ?\/?>|<(?=https?:|mailto:)|\bhttps?:\/\//g;
const DESTINATION = /\(((?:[^\s()]|\([^\s()]*\))*)(?: +"[^"\n]*")?\)/y;
const BRACKETED_URL = /<([^\s<>]+)>/y;
const BARE_URL = /(?:[^\s<>()[\]`"\u3000-\u303f\uff00-\uffef]|\([^\s<>()]*\))+/uy;
const SAFE_ADDRESS = /^(?:https?:\/\/|mailto:)/i;
const PUNCTUATION = /[\p{P}\p{S}]/u;

function matchAt(pattern, text, at) {
  pattern.lastIndex = at;
  return pattern.exec(text);
}

// An image becomes a link too, so that nothing is fetched.
function link(address, label = []) {
  const properties = {href: address, title: address, target: "_blank", rel: "noopener noreferrer"};
  return element("a", label.some(Boolean) ? label : [address], properties);
}

// From the start of each run of backticks to the start of the next that is as long.
function backtickPairs(text) {
  const pairs = new Map(), latest = new Map();
  for (const {0: run, index} of text.matchAll(/`+/g)) {
    if (latest.has(run.length)) pairs.set(latest.get(run.length), index);
    latest.set(run.length, index);
  }
  return pairs;
}

// CommonMark's rules for whether a run of *, _ or ~ may open and may close.
function flanks(run, before = " ", after = " ") {
  const isWord = (letter) => /\S/.test(letter) && !PUNCTUATION.test(letter);
  const touches = (inner, outer) => /\S/.test(inner) && (isWord(inner) || !isWord(outer)) &&
    !(run[0] === "_" && isWord(outer));
  const counts = run[0] === "~" ? run.length === 2 : run.length <= 4;
  return {opens: counts && touches(after, before), closes: counts && touches(before, after)};
}

// One pass. What may open a span goes into `parts` as text, and into `openers` with its place
// there. What closes one wraps the parts that came after its opener.
function inline(text) {
  const parts = [], pairs = backtickPairs(text);
  let openers = [], at = 0;
  const isBracket = ({run}) => run.endsWith("[");

  function open(run, closes = false) {
    openers.push({run, closes, place: parts.push(run) - 1});
    if (openers.length > MAX_NESTING) openers.shift();
  }

  function partsAfter({place}) {
    openers = openers.filter((opener) => opener.place <= place);
    return parts.splice(place + 1);
  }

  function emphasis(run, {opens, closes}) {
    // The "rule of three" keeps the ** of *a**b**c* from closing the first *.
    const fits = (opener) => opener.run[0] === run[0] &&
      !((opens || opener.closes) && run.length % 3 && (opener.run.length + run.length) % 3 === 0);
    let rest = run;
    for (let opener; closes && rest && (opener = openers.findLast(fits));) {
      const used = Math.min(2, rest.length, parts[opener.place].length);
      parts.push(element(run[0] === "~" ? "s" : used === 2 ? "strong" : "em", partsAfter(opener)));
      parts[opener.place] = parts[opener.place].slice(used);
      if (!parts[opener.place]) openers.pop();
      rest = rest.slice(used);
    }
    if (opens && rest) open(rest, closes);
    else parts.push(rest);
  }

  function closeBracket() {
    const opener = openers.findLast(isBracket);
    const destination = opener && matchAt(DESTINATION, text, at);
    if (!destination || !SAFE_ADDRESS.test(destination[1])) {
      openers = openers.filter((other) => other !== opener);
      return parts.push("]");
    }
    parts[opener.place] = link(destination[1], partsAfter(opener));
    openers = openers.filter((other) => !isBracket(other));
    at += destination[0].length;
  }

  function codeSpan(run, start) {
    if (!pairs.has(start)) return parts.push(run);
    const code = text.slice(at, pairs.get(start)).replaceAll("\n", " ");
    const isPadded = code.startsWith(" ") && code.endsWith(" ") && !isBlank(code);
    parts.push(element("code", [isPadded ? code.slice(1, -1) : code]));
    at = pairs.get(start) + run.length;
  }

  function autolink(opening, start) {
    const isBare = opening !== "<", pattern = isBare ? BARE_URL : BRACKETED_URL;
    const found = !openers.some(isBracket) && matchAt(pattern, text, start);
    if (!found) return parts.push(opening);
    at = start + found[0].length;
    while (isBare && ".,:;!?'*_~".includes(text[at - 1])) at--;
    const address = found[1] ?? text.slice(start, at);
    parts.push(SAFE_ADDRESS.test(address) ? link(address) : found[0]);
  }

  for (let found; (found = matchAt(MARKUP, text, at));) {
    const {0: mark, index: start} = found;
    parts.push(text.slice(at, start));
    at = start + mark.length;
    if (mark[0] === "\\") parts.push(mark[1]);
    else if (mark[0] === "`") codeSpan(mark, start);
    else if ("*_~".includes(mark[0])) emphasis(mark, flanks(mark, text[start - 1], text[at]));
    else if (mark.endsWith("[")) open(mark);
    else if (mark === "]") closeBracket();
    else if (mark.startsWith("<br")) parts.push(element("br"));
    else autolink(mark, start);
  }
  parts.push(text.slice(at));
  return parts;
}
