"""Images on their way in: decoding, limits, the command line and the server."""

import base64
import json
import struct
import zlib

import anthropic
import numpy as np
import openai
import pytest
from PIL import Image, ImageFile
from serving import chat, post, serving
from support import TARE, assistant, output_of, run, user
from vision_models import asking, data_url, image_url, picture, write_model

import tare
from tare import TareError
from tare.serve import feed
from tare.text import image_processors, images
from tare.text.conversation.messages import MAX_IMAGES, ImageSource

PICTURE = picture(37, 22)
URL = data_url(PICTURE)
MESSAGES = asking(PICTURE, "What?")
GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    write_model(folder := tmp_path_factory.mktemp("vision"), "qwen3-vl")
    return tare.LLM(folder, device="cpu", threads=1)


@pytest.fixture(scope="module")
def client(llm):
    with serving(llm) as client:
        yield client


def shown(url):
    [image] = images.decode_all([ImageSource("image", url)])
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


def encoded(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def claiming(width, height):
    """A small PNG whose header gives that size."""
    data = bytearray(base64.b64decode(URL.partition(",")[2]))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return encoded(data)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_exif_turns_a_picture_upright(kind):
    upright = Image.new("RGB", (32, 48), "white")
    upright.paste("black", (0, 0, 16, 16))
    exif = Image.Exif()
    for orientation, stored in [(6, upright.rotate(90, expand=True)), (3, upright.rotate(180))]:
        exif[0x0112] = orientation
        assert np.abs(shown(data_url(stored, kind, exif=exif)) - np.asarray(upright)).mean() < 3


def test_every_mode_gives_what_a_viewer_shows():
    palette = Image.new("P", (2, 2), 1)
    palette.putpalette([0, 0, 0, 10, 200, 30])
    deep = Image.fromarray(np.full((2, 2), 0x4040, np.uint16))
    frames = {"save_all": True, "append_images": [Image.new("RGB", (2, 2), "blue")]}
    for image, kind, options, colour in [
        (Image.new("RGBA", (2, 2), (0, 0, 200, 0)), "PNG", {}, (255, 255, 255)),
        (Image.new("RGBA", (2, 2), (0, 0, 255, 128)), "PNG", {}, (127, 127, 255)),
        (Image.new("RGB", (2, 2), (1, 2, 3)), "PNG", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        (Image.new("LA", (2, 2), (0, 51)), "PNG", {}, (204, 204, 204)),
        (Image.new("L", (2, 2), 77), "JPEG", {}, (77, 77, 77)),
        (Image.new("1", (2, 2), 1), "BMP", {}, (255, 255, 255)),
        (deep, "PNG", {}, (64, 64, 64)),
        (deep, "PNG", {"transparency": 0x4040}, (255, 255, 255)),
        (palette, "PNG", {}, (10, 200, 30)),
        (palette, "PNG", {"transparency": 1}, (255, 255, 255)),
        (Image.new("RGB", (2, 2), "red"), "GIF", frames, (255, 0, 0)),
        (Image.new("CMYK", (2, 2), (255, 0, 255, 0)), "JPEG", {}, (0, 255, 0)),
        (Image.new("CMYK", (2, 2), (0, 0, 0, 255)), "JPEG", {"icc_profile": b"?"}, (0, 0, 0)),
    ]:
        assert np.abs(shown(data_url(image, kind, **options)) - colour).max() <= 1, image.mode


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("picture.png", "must be a data URL"),
        ("data:image/png,plain", "must be a data URL"),
        ("data:image/png;base64,@@@@", "not valid base64"),
        ("data:image/png;base64,é", "not valid base64"),
        (encoded(b"<svg/>"), "is not an image in"),
        (data_url(PICTURE, "TIFF"), "is not an image in"),
        (URL[: len(URL) // 8 * 4 + 2], "is a damaged image"),
        (data_url(picture(402, 2)), "200 times the other"),
        (None, "image_url is not like"),
    ],
    ids=range(9),
)
def test_a_bad_image_is_named(llm, url, message):
    with pytest.raises(TareError, match=rf"^messages\[0\].content\[1\].*{message}"):
        llm.chat([user(["Look", image_url(url)])])


def test_limits_are_checked_before_any_image_is_decoded(llm, monkeypatch):
    large = "data:;base64," + "A" * (images.MAX_IMAGE_BYTES // 3 * 4 + 8)
    cases = [
        ([URL, claiming(9000, 9000)], "over 67,108,864 pixels"),
        ([URL, claiming(1 << 30, 1 << 30)], "over 67,108,864 pixels"),
        ([claiming(8000, 8000)] * 5, "the limit is 268,435,456"),
        ([URL, large], "over 32 MiB"),
        ([URL] * (MAX_IMAGES + 1), "one image too many"),
    ]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    for urls, message in cases:
        with pytest.raises(TareError, match=message):
            llm.chat([user(list(map(image_url, urls)))])


def test_resized_images_must_fit_the_context_and_their_own_limit(llm, monkeypatch):
    with pytest.raises(TareError, match="context length is 1024 tokens, and the images have more"):
        llm.chat(asking(*[picture(64, 64)] * 30))
    monkeypatch.setattr(image_processors, "MAX_RESIZED_PIXELS", 5000)
    with pytest.raises(TareError, match="over 5,000 pixels, once resized"):
        llm.chat(asking(*[picture(64, 64)] * 2))


def test_a_template_that_leaves_images_out_is_an_error(llm):
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    with pytest.raises(TareError, match="it shows 0 of 1 images"):
        tare.LLM(llm.folder, device="cpu", chat_template=template).chat(MESSAGES)


def test_images_follow_results_into_the_order_of_their_calls(llm):
    calls = [{"id": id, "function": {"name": "look", "arguments": "{}"}} for id in "ab"]
    results = [
        {"role": "tool", "tool_call_id": id, "content": [image_url(data_url(picture(width, 32)))]}
        for id, width in [("b", 64), ("a", 32)]
    ]
    prompt = llm.chat_format.encode([user("Look"), assistant("", tool_calls=calls), *results])
    assert [each.width for each in prompt.images] == [32, 64]


def test_run_shows_its_files_before_the_first_message(llm, tmp_path, text_folder):
    PICTURE.save(file := tmp_path / "a.png")
    assert tare.image_part(file) == image_url(URL)
    flags = ["--image", file, "--image", file, "--temperature=0", "--max-tokens=8", "--json"]
    lines = output_of(*TARE, "run", llm.folder, "--device=cpu", *flags, input="What?\nAnd?\n")
    first = llm.chat(talk := asking(PICTURE, PICTURE, "What?"), **GREEDY)
    second = llm.chat([*talk, first.message, user("And?")], **GREEDY)
    assert [json.loads(line)["tokens"] for line in lines.splitlines()] == [
        first.tokens,
        second.tokens,
    ]
    for words, message in [
        ([llm.folder, "--image", tmp_path / "none.png"], "none.png: No such file"),
        ([llm.folder, "--image", llm.folder / "config.json"], "config.json: is not an image"),
        ([llm.folder, "--image", file, "--raw"], "has no images"),
        ([text_folder, "--image", file], "takes no images"),
    ]:
        result = run(*TARE, "run", *words, "Hi")
        assert result.returncode != 0
        assert message in result.stderr


def test_each_api_gives_the_answer_of_the_library(llm, client):
    expected = llm.chat(MESSAGES, **GREEDY)
    answer = chat(client, MESSAGES, **GREEDY, n=2)
    assert [each.message.content for each in answer.choices] == [expected.text] * 2
    assert answer.usage.prompt_tokens == expected.prompt_tokens
    assert client.models.retrieve("m").input_modalities == ["text", "image"]

    parts = [{"type": "input_image", "image_url": URL}, {"type": "input_text", "text": "What?"}]
    options = {"model": "m", "temperature": 0, "max_output_tokens": 8}
    response = client.responses.create(input=[user(parts)], **options)
    assert response.output_text == expected.text
    later = client.responses.create(input="And?", previous_response_id=response.id, **options)
    assert later.output_text == llm.chat([*MESSAGES, expected.message, user("And?")], **GREEDY).text

    source = {"type": "base64", "media_type": "image/png", "data": URL.partition(",")[2]}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": "What?"}]
    with anthropic.Anthropic(base_url=client.url, api_key="none", max_retries=0) as claude:
        asked = {"model": "m", "messages": [user(blocks)]}
        message = claude.messages.create(**asked, max_tokens=8, extra_body={"temperature": 0})
        assert message.content[0].text == expected.text
        assert claude.messages.count_tokens(**asked).input_tokens == expected.prompt_tokens
        call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
        counts = [
            claude.messages.count_tokens(
                model="m",
                messages=[
                    user("Look"),
                    assistant([call]),
                    user([{"type": "tool_result", "tool_use_id": "a", "content": content}]),
                ],
            ).input_tokens
            for content in (blocks, blocks[1:])
        ]
    assert counts[0] - counts[1] == expected.prompt_tokens - len(
        llm.chat_format.encode([user("What?")])
    )


def test_an_image_may_have_far_more_characters_than_the_context_has_room_for(client):
    answer = chat(client, asking(picture(700, 600), "What?"), **GREEDY)
    assert answer.usage.prompt_tokens < 100


def test_the_server_opens_no_file_and_no_address(client, tmp_path):
    PICTURE.save(file := tmp_path / "a.png")
    for url in (str(file), file.as_uri(), f"{client.url}/health"):
        with pytest.raises(openai.BadRequestError, match="must be a data URL") as error:
            chat(client, [user([image_url(url)])])
        assert error.value.param == "messages[0].content[0]"
        with pytest.raises(openai.BadRequestError, match="must be a data URL"):
            post(client, "/v1/responses", input=[user([{"type": "input_image", "image_url": url}])])


def test_pixels_count_towards_what_the_server_holds(client, monkeypatch):
    flat = asking(Image.new("RGB", (64, 56)), "What?")
    monkeypatch.setattr(feed, "MAX_HELD_BYTES", 15_000)
    chat(client, flat, **GREEDY)
    with pytest.raises(openai.RateLimitError):
        chat(client, flat, **GREEDY, n=2)
