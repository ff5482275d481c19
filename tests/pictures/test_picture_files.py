"""Pictures as users store them: layouts, formats, and faulty files."""

import base64
import json

import datasets
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from tiny_vision import asked, file_of, picture

from afterword.chat.messages import normalised
from afterword.chat.pictures.picture import PictureToken, read_picture
from afterword.errors import UsageError

IMAGES = [picture(0), picture(1, 16, 32)]


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(file_of(image)).decode()}"


def user(content):
    return [{"role": "user", "content": content}]


def layouts(folder):
    """The same row, with two pictures before its text, as each trainer stores it."""
    names = [f"pictures/{place}.png" for place in range(2)]
    (folder / "pictures").mkdir()
    for name, image in zip(names, IMAGES, strict=True):
        image.save(folder / name)
    text, blank = {"type": "text", "text": "ab"}, {"type": "image"}
    structs = [{"bytes": file_of(image), "path": "gone.png"} for image in IMAGES]
    verl = [{"prompt": user("<image><image>ab"), "images": structs}]
    pd.DataFrame(verl).to_parquet(folder / "verl.parquet")
    pd.DataFrame([{"prompt": user([blank, blank, text]), "Images": names}]).to_csv(
        folder / "rows.csv", index=False
    )
    (folder / "paths.jsonl").write_text(json.dumps({"prompt": user("ab"), "images": names}))
    trl = [{"prompt": user([blank, blank, text]), "images": IMAGES}]
    features = {"images": datasets.List(datasets.Image())}
    chat = [{"type": "image_url", "image_url": {"url": data_url(x)}} for x in IMAGES]
    responses = [{"type": "input_image", "image_url": data_url(x)} for x in IMAGES]
    return {
        "TRL": trl,
        "TRL, with no parts": [{"prompt": user("ab"), "images": IMAGES}],
        "TRL, as a data set": datasets.Dataset.from_list(trl).cast_column(
            "images", features["images"]
        ),
        "verl": folder / "verl.parquet",
        "verl, in pandas": pd.read_parquet(folder / "verl.parquet"),
        "OpenAI's chats": [{"prompt": user([*chat, text])}],
        "OpenAI's responses": [
            {"prompt": user([*responses, {"type": "input_text", "text": "ab"}])}
        ],
        "Ollama": [{"prompt": [{"role": "user", "content": "ab", "images": IMAGES}]}],
        "a role as a person types it": [
            {"prompt": [{"role": " Human ", "content": "ab"}], "images": IMAGES}
        ],
        "paths": folder / "paths.jsonl",
        "CSV": folder / "rows.csv",
    }


def test_every_layout_gives_the_same_ids_and_pixels(train, vision_model, tmp_path):
    def first_prompt(data):
        sizes = {"steps": 1, "prompts_per_step": 1, "group_size": 2}
        return train(model=vision_model(), data=data, **sizes).watch.batches[0][0].prompt_ids

    expected = first_prompt([{"prompt": asked("ab", *IMAGES)}])
    for name, data in layouts(tmp_path).items():
        ids = first_prompt(data)
        assert ids == expected, name
        shown = dict.fromkeys(x.picture for x in ids if type(x) is PictureToken)
        assert [x.open().tobytes() for x in shown] == [x.tobytes() for x in IMAGES], name


def seen(content):
    return np.asarray(read_picture(content, "It").open())


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    lying = IMAGES[0].transpose(Image.Transpose.ROTATE_90)
    assert np.array_equal(seen(file_of(lying, exif=exif)), IMAGES[0])


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_what_is_transparent_is_white(mode):
    options = {"transparency": 0} if mode == "P" else {}
    assert (seen(file_of(Image.new(mode, (8, 8)), **options)) == 255).all()


@pytest.mark.parametrize(
    ("image", "kind", "colour"),
    [
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
        (Image.new("CMYK", (8, 8), (255, 0, 255, 0)), "TIFF", (0, 255, 0)),
        (Image.new("L", (8, 8), 100), "BMP", (100, 100, 100)),
        (Image.new("1", (8, 8), 1), "PNG", (255, 255, 255)),
        (Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)), "PNG", (100, 100, 100)),
        (Image.new("RGB", (8, 8), "blue").convert("P"), "GIF", (0, 0, 255)),
    ],
)
def test_other_modes_keep_their_colour(image, kind, colour):
    for given in (file_of(image, kind), image):
        assert np.abs(seen(given).astype(int) - colour).max() <= 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (file_of(picture(0, 64, 64))[:-200], "cut off"),
        (b"<html>Not found</html>", "is not a picture"),
        (file_of(IMAGES[0], "EPS"), "is not a picture"),
        (file_of(Image.new("1", (9000, 9000))), "over 80,000,000 pixels"),
        (file_of(Image.new("1", (1, 999))), "at most 200 times"),
        (file_of(IMAGES[0], "TIFF", save_all=True, append_images=IMAGES), "several pages"),
    ],
)
def test_a_faulty_picture_is_refused_with_its_row(train, tmp_path, content, message):
    IMAGES[0].save(tmp_path / "a.png")
    if content:
        (tmp_path / "b.png").write_bytes(content)
    rows = [json.dumps({"prompt": user("a"), "image": name}) for name in ("a.png", "b.png")]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    with pytest.raises(UsageError, match=rf"Row 2 of .*rows.jsonl: 'image' .*b.png.* {message}"):
        train(model="no such model", data=tmp_path / "rows.jsonl")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": user("<image>a"), "images": IMAGES}, "has 2 pictures, .* places for 1"),
        ({"prompt": user([{"type": "image"}])}, "with no picture"),
        ({"prompt": "a", "image": IMAGES[0]}, "plain text, .* Give --chat"),
        ({"prompt": user("a"), "image": "https://example.com/a.png"}, "is not fetched"),
        ({"prompt": user("a"), "video": "a.mp4"}, "only text and pictures"),
    ],
)
def test_a_picture_that_would_not_be_seen_is_refused(train, vision_model, row, message):
    with pytest.raises(UsageError, match=f"Row 1 of data.*{message}"):
        train(model=vision_model(), data=[row])


def test_a_chat_has_a_limit_of_pictures():
    with pytest.raises(UsageError, match="limit of 256 pictures"):
        normalised(asked("a", *[read_picture(IMAGES[0], "It")] * 257), "The chat")
