"""The chat page, in headless Chromium."""

import random
import shutil
from types import SimpleNamespace

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import expect, sync_playwright
from serving import ScriptedEngine, serving
from support import assistant, user
from vision_models import asking, picture, write_model

import tare

MARKUP = "<img src=x onerror=\"document.title='owned'\"><b>bold</b>\n&amp; 🙂"
CHROMIUM = shutil.which("chromium")
DOCUMENTS = [
    "# One\ntext\n### Three ##\n\nTwo\n---\n\n* * *\n#hashtag",
    "*a* **b** ***c*** _d_ __e__ ~~f~~ *g **h** i* **j *k*** *l**m**n* \\*o\\* **p",
    "snake_case_name, 2 * 3 * 4, ~5 or ~6, **bold:** and (*this*), a[0] and b[1](",
    "`a` ``b ` c`` `` `d` `` `*e*` *f `*` g* `open",
    '[a *b*](https://a.test/x_(y) "title") <mailto:me@a.test> [c] [[d]](http://a.test)',
    "- a\n- b\n  - c\n    more\nlazy\n\n  again\n- d\n\n7. e\n8. f\n   1) g\n\nafter",
    "1. Run:\n\n   ```sh\n   make\n\n     test\n   ```\n2. Done\n\n- a\n\t- b",
    "> a\nb\n>\n> > c\n> - d\n\nafter",
    "text\n````md\n```\n\t*a* <b>\n```\n````\n~~~\nstill streaming\n",
    "text\n| a | b | c |\n|:--|:-:|--:|\n| *1* | `x\\|y` | 3 | 4 |\n\na | b\n--- | ---\n1 | 2",
]
# The tags, texts and meaningful attributes of a document: ours, or else the given HTML.
OUTLINE = """([text, html]) => {
  const outline = (node) => {
    if (node.nodeType === Node.TEXT_NODE) return node.data.trim() ? [node.data] : [];
    if (node.matches("figcaption")) return [];
    if (node.matches("pre")) return [["PRE", node.textContent.trimEnd()]];
    const children = [...node.childNodes].flatMap(outline);
    if (node.matches("figure, div")) return children;
    const detail = node.getAttribute("href") ?? node.start ?? (node.align || node.style.textAlign);
    return [[node.tagName, detail, ...children]];
  };
  const theirs = element("div");
  theirs.innerHTML = html;
  return [outline(element("div", renderMarkdown(text))), outline(theirs)];
}"""

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs the program chromium")


@pytest.fixture(scope="module")
def site(chat_folder):
    llm = tare.LLM(chat_folder, device="cpu", threads=1, chat_template="<think> {{ messages }}")
    llm.engine = ScriptedEngine(llm)
    expect.set_options(timeout=30_000)
    with serving(llm, api_keys=["secret"]) as client, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        yield SimpleNamespace(engine=llm.engine, url=client.url, browser=browser)


@pytest.fixture
def page(site):
    """Whatever a test does, the page must have no error, and fetch from its server alone."""
    with site.browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, requested, errors = context.new_page(), [], []
        page.on("request", lambda request: requested.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(site.url)
        log_in(page)
        yield page
        assert (page.title(), errors) == ("Tare", [])
        paths = {url.removeprefix(site.url) for url in requested}
        assert paths <= {"/", "/v1/models", "/v1/chat/completions"}


def log_in(page):
    expect(page.get_by_role("alert")).to_contain_text("API key")
    page.get_by_label("API key").fill("secret")
    page.keyboard.press("Enter")
    expect(page.locator("#login")).to_be_hidden()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def finish(page):
    expect(page.locator("#send")).to_have_text("Send")


def say(page, text):
    """Returns the request's body."""
    finish(page)
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def test_the_page_chats_shows_its_figures_and_keeps_html_as_text(site, page):
    expect(page.locator("#memory")).to_contain_text("of memory saved")
    site.engine.script = f"<think>Hm <i>.</think>{MARKUP}"
    say(page, MARKUP)
    expect(page.locator(".answer")).to_have_text(MARKUP)
    expect(page.locator("details p")).to_have_text("Hm <i>.")
    expect(page.locator("small")).to_contain_text("tokens/s")
    assert page.locator("#log img, #log b, #log i").count() == 0

    finish(page)
    site.engine.script = "# Title\n```\n" + "on and " * 3000
    assert say(page, "More")["messages"] == [user(MARKUP), assistant(MARKUP), user("More")]
    expect(page.locator(".answer pre")).to_contain_text("on and")
    title = page.locator(".answer h1").element_handle()
    press(page, "Stop")
    expect(page.locator("small").last).to_contain_text("(interrupted)")
    assert title.evaluate("node => node.isConnected")

    say(page, "1" * 9000)
    expect(page.get_by_role("alert")).to_contain_text("context length")
    expect(page.get_by_label("Message")).to_have_value("1" * 9000)
    press(page, "New chat")
    expect(page.locator("#log")).to_be_empty()
    assert site.engine.stats().running == 0


def test_settings_are_sent_and_all_but_the_key_survives_a_reload(site, page):
    site.engine.script = "**Yes.**"
    assert not {"temperature", "seed", "max_tokens"} & set(say(page, "One"))
    press(page, "Settings")
    values = {"System prompt": "Be brief.", "Temperature": "0", "Top-p": "0.5", "Seed": "7"}
    for label, value in values.items():
        page.get_by_label(label).fill(value)
    finish(page)
    page.get_by_label("Message").fill("half typed")

    page.reload()
    expect(page.locator(".answer strong")).to_have_text("Yes.")
    assert "secret" not in page.evaluate("JSON.stringify([localStorage, sessionStorage])")
    log_in(page)
    expect(page.get_by_label("Message")).to_have_value("half typed")
    body = say(page, "Two")
    system = {"role": "system", "content": "Be brief."}
    assert body["messages"] == [system, user("One"), assistant("**Yes.**"), user("Two")]
    assert (body["temperature"], body["top_p"], body["seed"]) == (0, 0.5, 7)
    expect(page.locator(".answer strong")).to_have_count(2)

    site.engine.script = "on and " * 3000
    say(page, "Three")
    expect(page.locator(".answer").last).to_contain_text("on and")
    page.reload()
    expect(page.locator(".answer").last).to_contain_text("on and")

    press(page, "New chat")
    page.reload()
    expect(page.locator("#log")).to_be_empty()


def test_answers_and_code_are_copied_and_the_last_answer_is_retried(site, page):
    code = "all:\n\techo '<b>'"
    site.engine.script = f"Try **this**:\n```make\n{code}\n```"
    say(page, "How?")
    finish(page)
    press(page, "Copy code")
    assert page.evaluate("navigator.clipboard.readText()") == code
    # As on a phone that reaches the server without TLS.
    page.evaluate("""window.clipboard = navigator.clipboard;
                     Object.defineProperty(navigator, "clipboard", {value: null}); 0""")
    press(page, "Copy answer")
    assert page.evaluate("clipboard.readText()") == site.engine.script

    site.engine.script = "Again."
    press(page, "Retry")
    expect(page.locator(".answer")).to_have_text(["Again."])
    assert site.engine.prompts[-1] == site.engine.prompts[-2]

    page.route("**/chat/completions", lambda route: route.fulfill(status=502, body="<html>"))
    press(page, "Retry")
    expect(page.get_by_role("alert")).to_contain_text("502")
    expect(page.locator(".answer")).to_have_text(["Again."])


def test_the_picker_offers_the_models_that_generate(page):
    cards = [{"id": "vectors", "task": "embed"}, {"id": "m", "task": "generate"}]
    cards += [{"id": "ranks", "task": "rerank"}, {"id": "<b>adapter"}]
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": cards}))
    page.reload()
    expect(page.locator("option")).to_have_text(["m", "<b>adapter"])
    page.get_by_label("Model").select_option("<b>adapter")
    page.reload()
    expect(page.get_by_label("Model")).to_have_value("<b>adapter")
    assert say(page, "Hi")["model"] == "<b>adapter"

    del cards[1:]
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("generates text")


def test_a_phone_scrolls_only_wide_code_and_tables_sideways(site, page):
    page.set_viewport_size({"width": 320, "height": 600})
    wide = "wide" * 30
    site.engine.script = f"{wide}\n```\n{wide}\n```\n|{wide}|\n|-|"
    say(page, wide)
    finish(page)
    press(page, "Settings")
    for part in page.locator("html, #log, #settings").all():
        assert part.evaluate("node => node.scrollWidth") <= 320


def test_markdown_is_rendered_as_markdown_it_renders_it(site):
    peer = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
    with site.browser.new_context(bypass_csp=True) as context:  # To parse the peer's HTML.
        page = context.new_page()
        page.goto(site.url)
        for text in DOCUMENTS:
            tokens = peer.parse(text)
            for token in tokens:
                token.hidden = False  # A tight list has paragraphs too.
            html = peer.renderer.render(tokens, peer.options, {})
            ours, theirs = page.evaluate(OUTLINE, [text, html])
            assert ours == theirs


def test_links_lead_only_to_the_web_and_to_mail(site, page):
    unsafe = "[a](javascript:alert(1)) [b](data:text/html,x) [c](//a.test) [d](/metrics) <file:///>"
    safe = "![picture](https://a.test/p.png) (see https://a.test/b_(c).) [e](MAILTO:e@a.test)"
    site.engine.script = f"{unsafe} {safe}"
    say(page, "Links")
    finish(page)
    expect(page.locator(".answer")).to_contain_text(unsafe)
    links = page.locator("a").evaluate_all("all => all.map((a) => [a.text, a.href])")
    assert links == [
        ["picture", "https://a.test/p.png"],
        ["https://a.test/b_(c)", "https://a.test/b_(c)"],
        ["e", "mailto:e@a.test"],
    ]


def test_any_text_renders_with_its_words_in_order(page):
    marks = ["*", "**", "_", "~~", "`", "[", "]", "(", "\\", "\n", "\n\n", " ", "  ", "\t"]
    marks += ["- ", "> ", "# ", "---", "|", "<"]
    choose = random.Random(0).choice
    words = [chr(0x4E00 + at) for at in range(20)]
    texts = ["".join(choose(marks) + choose([*marks, ""]) + w for w in words) for _ in range(2000)]
    script = "all => all.map((text) => element('div', renderMarkdown(text)).textContent)"
    for text, shown in zip(texts, page.evaluate(script, texts), strict=True):
        assert [letter for letter in shown if letter in words] == words, text


def test_degenerate_text_takes_linear_time_and_nests_no_deeper_than_a_browser_bears(page):
    units = ["*", "*a ", "[", "[a](", "[a](b(c)", '[a](b "', "<http:", "http://a(", "`", "``a`"]
    units += [" ", " #", "- ", "> ", "1. ", "|", "\n", "- a\n\n", "a|b\n", "|-"]
    script = """([head, tail]) => {
      const text = `a|b\\n-|-\\n\\n${head.repeat(2e5 / head.length)}x${tail.repeat(5e4)}`;
      const start = performance.now();
      const root = element("div", renderMarkdown(text));
      return [performance.now() - start, !root.querySelector(":scope" + " > *".repeat(80))];
    }"""
    for head, tail in [*((unit, "") for unit in units), ("*a ", " a*"), ("*", "*"), ("[", "]")]:
        # Quadratic time would be 4e10 steps.
        milliseconds, is_shallow = page.evaluate(script, [head, tail])
        assert (milliseconds < 10_000, is_shallow) == (True, True), head


def test_a_picture_is_attached_sent_and_kept_only_for_a_model_that_takes_it(site, page, tmp_path):
    expect(page.get_by_role("button", name="Image", exact=True)).to_be_hidden()
    write_model(tmp_path, "qwen3-vl")
    for name, seed in [("a.png", 0), ("b.png", 1)]:
        picture(30, 20, seed).save(tmp_path / name)
    llm = tare.LLM(tmp_path, device="cpu", threads=1)
    llm.engine = ScriptedEngine(llm)
    llm.engine.script = "Noise."
    with serving(llm) as client, site.browser.new_context() as context:
        page = context.new_page()
        page.goto(client.url)
        with page.expect_file_chooser() as chooser:
            press(page, "Image")
        chooser.value.set_files([tmp_path / "a.png", tmp_path / "b.png"])
        expect(page.get_by_label("Remove image")).to_have_count(2)
        page.get_by_label("Remove image").first.click()
        asked = asking(picture(30, 20, 1), "What?")
        assert say(page, "What?")["messages"] == asked
        expect(page.locator(".answer")).to_have_text("Noise.")
        assert "<boi><image>" in llm.engine.prompts[-1]

        finish(page)
        page.reload()
        expect(page.locator(".user img")).to_have_js_property("naturalWidth", 30)
        assert say(page, "More")["messages"] == [*asked, assistant("Noise."), user("More")]
        finish(page)
        page.locator("#files").set_input_files(tmp_path / "config.json")
        expect(page.get_by_role("alert")).to_contain_text("config.json is not an image")
