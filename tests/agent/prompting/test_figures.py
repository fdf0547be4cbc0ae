import base64
import io

from mcp import Client
from PIL import Image
from scripted import ScriptedModel, call

from sandbox.descriptions import figures
from sandbox.server.mcp.stdio import create_server

TALL = "from PIL import Image; Image.new('1', (2400, 9000), 1).save('tall.png')"
NOISE = """
import os
from PIL import Image
for n in range(3):
    Image.frombytes('RGB', (600, 600), os.urandom(600 * 600 * 3)).save(f'{n}.png', compress_level=0)
Image.new('RGB', (8100, 90)).save('wide.jpg')
"""


def opened(text):
    return Image.open(io.BytesIO(base64.b64decode(text)))


def test_a_picture_is_scaled_in_the_sandbox_and_its_file_stays(box):
    assert box.python(
        "from PIL import Image\n"
        "Image.new('I;16', (100, 4000), 32768).save('deep.png'); Image.new('P', (9, 9)).save('small.png')\n"
        "open('cut.png', 'wb').write(open('deep.png', 'rb').read()[:99])"
    ).ok
    before = box.read_file("deep.png")
    (deep, small), notes = figures.fitted(box, ["deep.png", "small.png", "cut.png", "gone.png"])
    assert opened(deep.base64).size == (50, 2000) and opened(deep.base64).getpixel((9, 9))[0] == 128
    assert base64.b64decode(small.base64) == box.read_file("small.png")
    assert "50 by 2000" in notes[0] and '"cut.png" is not shown' in notes[1] and len(notes) == 2
    assert box.read_file("deep.png") == before


def test_a_model_is_shown_a_tall_figure_within_the_limits(ask):
    model = ScriptedModel([call("python", code=TALL), "Drawn."], profile={"image_inputs": True})
    ask(model)
    (shown,) = [block for m in model.seen[1] for block in m.content_blocks if block["type"] == "image"]
    assert (opened(shown["base64"]).size, shown["mime_type"]) == ((533, 2000), "image/png")


async def test_an_mcp_result_stays_under_a_megabyte_and_holds_no_broken_picture(any_box):
    async with Client(create_server(any_box)) as client:
        made = await client.call_tool("python", {"code": NOISE})
        read = await client.call_tool("read_file", {"path": "0.png"})
        broken = await client.call_tool("python", {"code": "open('bad.png', 'wb').write(b'\\x89PNG!')"})
    for result, count in (made, 4), (read, 1), (broken, 0):
        images = [block for block in result.content if block.type == "image"]
        assert len(images) == count and len(result.model_dump_json()) < 1_000_000
        for image in images:
            assert max(opened(image.data).size) <= 2000
            assert opened(image.data).get_format_mimetype() == image.mime_type
    assert len(any_box.read_file("0.png")) > 1_000_000 and "not shown" in broken.content[-1].text


async def test_a_large_picture_of_another_format_is_scaled_and_a_small_one_comes_whole(any_box):
    assert any_box.python(
        "import os; from PIL import Image\n"
        "Image.frombytes('RGB', (600, 600), os.urandom(600 * 600 * 3)).save('heavy.bmp')\n"
        "for name in 'tall.gif', 'tall.webp': Image.new('L', (40, 8100), 128).save(name)\n"
        "Image.new('I;16B', (40, 4000), 32768).save('deep.tif'); Image.new('L', (9, 9)).save('small.tif')\n"
        "Image.linear_gradient('L').convert('F').point(lambda v: v / 255).resize((40, 4000)).save('real.tif')"
    ).ok
    async with Client(create_server(any_box)) as client:
        for path in "heavy.bmp", "tall.gif", "tall.webp", "deep.tif", "real.tif":
            result = await client.call_tool("read_file", {"path": path})
            shown = opened(result.content[0].data).convert("L")
            assert max(shown.size) <= 2000 and len(result.model_dump_json()) < 1_000_000
            assert path == "heavy.bmp" or 120 < shown.getpixel((5, 1000)) < 136
        small = await client.call_tool("read_file", {"path": "small.tif"})
    assert base64.b64decode(small.content[0].resource.blob) == any_box.read_file("small.tif")
