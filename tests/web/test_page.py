"""The page in Chromium, on a real `Index` with the fake model."""

import json
import re
from itertools import combinations
from urllib.parse import parse_qs, quote, urlsplit

import numpy as np
import pytest
from PIL import Image
from pillow_heif import from_pillow
from playwright.sync_api import expect

from sg_retrieval import Index
from sg_retrieval.core.drawing import PALETTE
from tests.search.fake_model import draw_photo
from tests.web.helpers import (
    MARKUP_NAME,
    PHOTO_COUNT,
    PHOTO_SIZE,
    TOKEN,
    get_cell_box,
    run_server,
    set_orientation,
)

expect.set_options(timeout=15_000)

QUERY_URL = "?q=dog on a sofa"
NARROW_VIEWPORT = {"width": 390, "height": 800}
FIVE_NAMES = ["motorcycle", "traffic light", "person", "helmet", "building"]


def build_graph_url(objects, triplets=(), **fields):
    relationships = [dict(zip(("subject", "predicate", "object"), row, strict=True)) for row in triplets]
    return "?graph=" + quote(json.dumps({"objects": objects, "relationships": relationships, **fields}))


def read_url_graph(page):
    return json.loads(parse_qs(urlsplit(page.evaluate("location.href")).query)["graph"][0])


def expect_graph(page, description):
    expect(page.locator("#diagram svg")).to_have_accessible_name(description)


def expect_first_result(page, photo_id):
    expect(page.locator("#grid .name").first).to_have_text(photo_id)


def expect_tile_count(page, count):
    expect(page.locator("#grid li")).to_have_count(count)


def open_editor(page, url):
    page.goto(url)
    page.get_by_role("button", name="Edit").click()


def open_first_photo(page, url):
    page.goto(url)
    page.locator("#grid a").first.click()


def submit_search(page, text):
    page.keyboard.press("/")
    page.keyboard.type(f"{text}\n")


def scroll_page(page, top):
    page.evaluate("top => scrollTo(0, top)", top)
    assert page.evaluate("scrollY") == top


def expect_scroll_top(page, top):
    page.wait_for_function("top => scrollY === top", arg=top)


def measure_box(box, photo_size=PHOTO_SIZE):
    """Return the position of the element `box` in the pixels of its photo."""
    drawn, photo = box.bounding_box(), box.locator("..").bounding_box()
    scale = photo_size[0] / photo["width"]
    corner = (drawn["x"] - photo["x"]) * scale, (drawn["y"] - photo["y"]) * scale
    return pytest.approx([*corner, drawn["width"] * scale, drawn["height"] * scale], abs=photo_size[0] / 80)


def get_rectangles(locator):
    return locator.evaluate_all("elements => elements.map(element => element.getBoundingClientRect())")


def compute_overlap(first, second):
    width = min(first["right"], second["right"]) - max(first["left"], second["left"])
    height = min(first["bottom"], second["bottom"]) - max(first["top"], second["top"])
    return max(width, 0) * max(height, 0)


def format_css_color(hex_color):
    return f"rgb{tuple(bytes.fromhex(hex_color[1:]))}"


# Searching


def test_search_draws_boxes_in_node_colors(page):
    page.goto("/")
    expect(page.locator("#welcome")).to_contain_text(f"{PHOTO_COUNT + 1} photos")
    page.keyboard.type("a sofa on a dog\n")
    expect_graph(page, "[sofa] on [dog]")
    expect_first_result(page, "trip/sofa on dog.png")
    tile = page.locator("#grid li").first
    expect(tile.locator("img")).to_have_js_property("naturalWidth", PHOTO_SIZE[0])
    for index, expected_box in enumerate([get_cell_box(2, 0), get_cell_box(2, 1)]):
        box, color = tile.locator(".box").nth(index), format_css_color(PALETTE[index][0])
        assert measure_box(box) == expected_box
        expect(box).to_have_css("border-color", color)
        expect(page.locator(".node rect").nth(index)).to_have_css("fill", color)


def test_results_separate_matches_from_other_photos(page):
    page.goto(QUERY_URL)
    expect(page.locator("#status")).to_have_text("1 match in 61 photos")
    expect(page.locator("#matches .name")).to_have_text(["dog on sofa.png"])
    expect(page.locator("#others li")).to_have_count(23)
    submit_search(page, "a dog on a cat")
    expect(page.locator("#status")).to_have_text("No photo fits")
    expect(page.locator("#matches li")).to_have_count(0)
    expect(page.get_by_text("Nearest other photos")).to_be_visible()


def test_counted_object_shows_every_instance(page):
    page.goto(build_graph_url([{"name": "cat", "min_count": 2}]))
    expect(page.locator("#matches li")).to_have_count(1)
    expect(page.locator("#matches .box")).to_have_count(2)
    expect(page.locator(".node text")).to_have_text(["cat", "at least 2"])
    page.locator("#matches a").click()
    expect(page.locator("#groundings")).to_have_text("No other boxes fit the search.")


def test_filters_apply_and_survive_reload(page):
    page.goto("?q=dog")
    page.get_by_role("button", name="Filters").click()
    page.get_by_label("Probability").select_option("0.5")
    expect_tile_count(page, 3)
    page.get_by_label("Order").select_option("date")
    expect(page.locator("#grid time")).to_have_text(["Aug 15, 2023", "Jan 10, 2021", "May 1, 2020"])
    page.get_by_label("Subdirectory").select_option("trip")
    expect_tile_count(page, 2)
    page.get_by_label("Taken before").fill("2022-01-01")
    expect_tile_count(page, 1)
    page.reload()
    expect(page.locator("#grid .name")).to_have_text(["trip/dog.png"])
    expect(page.get_by_label("Taken before")).to_have_value("2022-01-01")
    page.get_by_label("Clear filters").click()
    expect_tile_count(page, 24)


def test_superseded_search_is_aborted(page):
    held_routes = []
    page.route("**/api/search", lambda route: held_routes.append(route), times=1)
    with page.expect_request("**/api/search"):
        page.goto("?q=dog")
    with page.expect_event("requestfailed", lambda request: "dog" in (request.post_data or "")):
        submit_search(page, "cat")
    expect_graph(page, "[cat]")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_invalid_link_gets_plain_message(page):
    invalid_graph = "The graph in this link is not valid. Check that the whole link was copied."
    for url, expected_message in {
        "?q=dog&top=500": "top is 500, but must be a whole number from 1 to 240.",
        "?graph=5": invalid_graph,
        '?graph={"obj': invalid_graph,
    }.items():
        page.goto(url)
        expect(page.get_by_role("alert")).to_have_text(expected_message)


def test_file_names_and_queries_stay_text(page):
    open_first_photo(page, build_graph_url([{"name": "cat", "attributes": ["<i>x</i>"]}, "sofa"]))
    expect(page.locator("#detail-name")).to_have_text(MARKUP_NAME)
    expect(page.locator("#detail img")).to_have_js_property("naturalWidth", PHOTO_SIZE[0])
    expect(page.locator("#breakdown")).to_contain_text("is <i>x</i>")
    expect(page.locator("i, img[src=x]")).to_have_count(0)


def test_login_form_accepts_printed_address(open_page, server_url):
    page = open_page(server_url, token="wrong")
    page.goto(QUERY_URL)
    page.get_by_label("Address or token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_text("That token is wrong")).to_be_visible()
    page.get_by_label("Address or token").fill(f"{server_url}?token={TOKEN}")
    page.keyboard.press("Enter")
    expect_first_result(page, "dog on sofa.png")
    assert TOKEN not in page.url


def test_theme_follows_color_scheme(page):
    page.goto("/")
    for scheme, color in (("light", "#f7f7f5"), ("dark", "#131416")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("html")).to_have_css("background-color", format_css_color(color))


# Scrolling, history and the keyboard


def test_typing_keeps_scroll_position_and_new_search_resets_it(page):
    page.goto(QUERY_URL)
    expect_tile_count(page, 24)
    scroll_page(page, 900)
    page.keyboard.press("/")
    page.keyboard.type("sofa on a dog")
    assert page.evaluate("scrollY") == 900
    page.keyboard.press("Enter")
    expect_first_result(page, "trip/sofa on dog.png")
    assert page.evaluate("scrollY") == 0
    page.go_back()
    expect_scroll_top(page, 900)


def test_reload_restores_results_and_scroll_position(page):
    page.goto(QUERY_URL)
    page.get_by_text("Show more").click()
    expect(page).to_have_url(re.compile("top=48$"))
    scroll_page(page, 2000)
    page.reload()
    expect_tile_count(page, 48)
    expect_scroll_top(page, 2000)


def test_closed_photos_leave_no_history_entries(page):
    page.goto("?q=cat")
    expect_graph(page, "[cat]")
    submit_search(page, "dog")
    expect_graph(page, "[dog]")
    for index in range(3):
        page.locator("#grid a").nth(index).click()
        page.get_by_label("Close").click()
    expect(page).not_to_have_url(re.compile("photo="))
    page.locator("#grid a").first.click()
    page.go_back()
    expect(page.get_by_role("dialog")).to_be_hidden()
    expect_graph(page, "[dog]")
    page.go_back()
    expect_graph(page, "[cat]")


def test_uncommitted_text_keeps_forward_history(page):
    open_editor(page, QUERY_URL)
    page.get_by_label("Reverse relationship 1").click()
    expect_graph(page, "[sofa] on [dog]")
    page.get_by_label("Object 1 name").press_sequentially("gy")
    page.go_back()
    expect_graph(page, "[dog] on [sofa]")
    expect(page.get_by_label("Object 1 name")).to_have_value("dog")
    page.go_forward()
    expect_graph(page, "[sofa] on [dog]")


def test_keyboard_reaches_and_opens_photos(page):
    page.goto(QUERY_URL)
    expect_first_result(page, "dog on sofa.png")
    tiles = page.locator("#grid a")
    for key in ("/", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(tiles.first).to_be_focused()
    for key in ("ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#detail-rank")).to_have_text("2 of 24+")
    page.keyboard.press("ArrowLeft")
    expect(page.get_by_role("dialog")).to_have_accessible_name("dog on sofa.png")
    page.keyboard.press("Escape")
    expect(tiles.first).to_be_focused()
    page.keyboard.press("ArrowDown")
    expect(page.locator("#others a").first).to_be_focused()


# Paging and connection errors


def test_show_more_passes_candidate_limit_without_repeats(page):
    page.goto(QUERY_URL)
    expect_tile_count(page, 24)
    first_page = page.locator("#grid .name").all_text_contents()
    for expected_top in (48, 72):
        page.get_by_text("Show more").click()
        expect(page).to_have_url(re.compile(f"top={expected_top}$"))
    names = page.locator("#grid .name").all_text_contents()
    assert (names[:24], len(names), len(set(names))) == (first_page, PHOTO_COUNT, PHOTO_COUNT)
    expect(page.get_by_text("Show more")).to_be_hidden()


def test_show_more_includes_photos_indexed_meanwhile(open_page, mutable_index, photo_directory):
    with run_server(mutable_index) as url:
        page = open_page(url)
        page.goto("?q=cat on a dog&top=2")
        expect_tile_count(page, 2)
        draw_photo(photo_directory / "new.png", cat=[(1, 1)], dog=[(1, 2)])
        Index.build(photo_directory, mutable_index.folder)
        page.get_by_text("Show more").click()
        expect_tile_count(page, 4)
        expect(page.locator("#status")).to_have_text("1 match in 4 photos")
        expect(page.get_by_role("link", name="new.png")).to_be_focused()


def test_next_on_last_photo_loads_more(page):
    page.goto(QUERY_URL)
    page.locator("#grid a").nth(23).click()
    page.get_by_label("Next photo").click()
    expect(page.locator("#detail-rank")).to_have_text(re.compile("^25 of "))
    page.keyboard.press("Escape")
    expect(page).to_have_url(re.compile("top=48$"))
    expect(page.locator("#grid a").nth(24)).to_be_focused()


def test_connection_loss_keeps_results_and_offers_retry(page):
    def retry_after_failure(locator):
        page.route("**/api/**", lambda route: route.abort())
        tile_count = page.locator("#grid li").count()
        locator.click()
        expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached")
        expect(page.locator("#grid li:visible")).to_have_count(tile_count)
        expect(page.locator("[data-error*='no longer']")).to_have_count(0)
        page.unroute("**/api/**")
        page.get_by_role("button", name="Retry").click()

    open_editor(page, QUERY_URL)
    expect_tile_count(page, 24)
    retry_after_failure(page.get_by_text("Show more"))
    expect(page.locator("#grid li").nth(47)).to_be_visible()
    retry_after_failure(page.get_by_label("Reverse relationship 1"))
    expect_first_result(page, "trip/sofa on dog.png")
    page.locator("#grid a").first.click()
    retry_after_failure(page.get_by_label("Next photo"))
    expect(page.locator("#detail img")).to_have_js_property("naturalWidth", PHOTO_SIZE[0])


# The detail dialog


def test_detail_gives_each_probability_in_words(page):
    open_first_photo(page, "?q=dog on a sofa&subdirectory=trip&after=2023")
    expect(page.locator("#detail-name")).to_have_text("trip/sofa on dog.png")
    expect(page.locator("#verdict")).to_contain_text(re.compile("(unlikely|doubtful) that this photo fits"))
    expect(page.locator("#breakdown th")).to_have_text(["dog", "sofa", "dog on sofa"])
    likely, unlikely = re.compile("^(very )?likely$"), re.compile("unlikely$|doubtful")
    expect(page.locator("#breakdown .term")).to_have_text([likely, likely, unlikely])
    page.locator("#breakdown tr").nth(1).hover()
    expect(page.locator("#detail .box:visible")).to_have_text([re.compile(r"sofa \d\d%")])


def test_detail_downloads_original_and_copies_path(page, index):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    open_first_photo(page, QUERY_URL)
    with page.expect_download() as download:
        page.get_by_text("Download original").click()
    path = index.path_of("dog on sofa.png")
    assert download.value.suggested_filename == path.name
    assert download.value.path().read_bytes() == path.read_bytes()
    page.get_by_text("Copy path").click()
    expect(page.locator("#copy-status")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == str(path)


def test_link_keeps_selected_grounding(page):
    page.goto("?q=cat")
    page.get_by_role("link", name="two cats").click()
    box = page.locator("#detail .box")
    first_box = box.bounding_box()
    page.get_by_text("No. 2").click()
    second_box = box.bounding_box()
    assert second_box != first_box
    shared_url = page.evaluate("location.href")
    page.goto("/")
    page.goto(shared_url)
    expect(page.get_by_label("No. 2")).to_be_checked()
    assert box.bounding_box() == second_box


def test_groundings_omit_swapped_boxes_and_copies_are_grouped(page):
    open_first_photo(page, "?q=two cats")
    expect(page.locator("#grid .name", has_text="two cats")).to_have_count(1)
    expect(page.locator("#copies li")).to_have_text([re.compile("two cats")])
    expect(page.locator("#groundings > *")).to_be_visible()
    box_sets = []
    for option in page.locator("#groundings label").all() or [page.locator("#verdict")]:
        option.click()
        box_sets.append(sorted((box["x"], box["y"]) for box in get_rectangles(page.locator("#detail .box"))))
    assert len(box_sets[0]) == 2
    assert all(first != second for first, second in combinations(box_sets, 2))


def test_grid_shows_heic_rotated_large_and_deleted_photos(open_page, tmp_path, pack):
    directory = tmp_path / "photos"
    with Image.open(draw_photo(directory / "deleted.png", dog=[(3, 0)])) as image:
        heic_image = image.resize((160, 80), Image.Resampling.NEAREST)
        from_pillow(heic_image).save(directory / "phone.heic", quality=-1, chroma=444)
        image.transpose(Image.Transpose.ROTATE_90).save(directory / "rotated.png")
        image.convert("P").resize((8000, 4000), Image.Resampling.NEAREST).save(directory / "large.png")
    set_orientation(directory / "rotated.png", orientation=6)
    index = Index.build(directory, tmp_path / "index", pack)
    (directory / "deleted.png").unlink()
    with run_server(index) as url:
        page = open_page(url)
        page.goto("?q=dog")
        for name, width in (("phone.heic", 160), ("rotated.png", 80), ("large.png", 640)):
            tile = page.get_by_role("link", name=name)
            expect(tile.locator("img")).to_have_js_property("naturalWidth", width)
            assert measure_box(tile.locator(".box")) == get_cell_box(3, 0)
        deleted_photo = page.get_by_role("link", name="deleted.png").locator(".photo")
        expect(deleted_photo).to_have_attribute("data-error", "This photo can no longer be read.")
        expect(page.get_by_role("alert")).to_be_hidden()


# The editor


def test_edit_keeps_search_text_and_drops_stale_caption(page):
    open_editor(page, QUERY_URL)
    expect(page.get_by_label("Looks like")).to_have_value("dog on a sofa")
    page.get_by_label("Reverse relationship 1").click()
    expect_first_result(page, "trip/sofa on dog.png")
    assert "caption" not in read_url_graph(page)
    page.reload()
    expect_graph(page, "[sofa] on [dog]")
    expect(page.get_by_role("searchbox")).to_have_value("dog on a sofa")
    page.get_by_role("button", name="Search", exact=True).click()
    expect_graph(page, "[dog] on [sofa]")


def test_edit_keeps_caption_that_describes_no_object(page):
    open_editor(page, build_graph_url([], caption="skiing", negated_captions=["blurry"]))
    expect(page.locator("#captions li")).to_have_text(["Looks like skiing", "Does not look like blurry"])
    page.get_by_label("New object").fill("dog")
    page.keyboard.press("Enter")
    expect(page.locator(".node")).to_have_text(["dog"])
    assert read_url_graph(page)["caption"] == "skiing"


def test_editor_builds_graph(page):
    open_editor(page, QUERY_URL)
    page.get_by_label("New object").fill("Dog")
    page.keyboard.press("Enter")
    expect_graph(page, "[dog 1] on [sofa]; [dog 2]")
    page.get_by_role("button", name="Add relationship").click()
    page.keyboard.type("under\n")
    page.get_by_label("Remove object 2").click()
    expect_graph(page, "[dog 1] under [dog 2]")
    page.locator(".node").first.click()
    expect(page.get_by_label("Object 1 name")).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.type("big, not red\n")
    page.get_by_label("Relationship 1 subject").select_option(label="dog 2")
    expect_graph(page, "[dog 2] under [dog 1: big, not red]")
    page.get_by_label("Remove relationship 1").click()
    expect_graph(page, "[dog 1: big, not red]; [dog 2]")


def test_editor_sets_absence_count_position_and_alternatives(page):
    open_editor(page, build_graph_url(["sofa", "dog", "cat", "bird"]))
    for toggle in page.get_by_label("Count, position").all():
        toggle.click()
    page.get_by_label("Object 1 quantity").select_option(label="none")
    page.get_by_label("Object 3 quantity").select_option(label="between")
    page.get_by_label("Object 3 maximum count").fill("5")
    page.get_by_label("Object 3 maximum count").press("Enter")
    page.get_by_label("Object 4 position").select_option("top left")
    for number in (3, 4):
        page.get_by_label(f"Object {number} alternative").select_option(label="dog")
    page.get_by_label("Remove object 2").click()
    expect(page.locator(".node")).to_have_text(["no sofa", "cat2 to 5", "birdat the top left"])
    assert read_url_graph(page)["objects"] == [
        {"name": "sofa", "attributes": [], "absent": True},
        {"name": "cat", "attributes": [], "min_count": 2, "max_count": 5},
        {"name": "bird", "attributes": [], "position": ["top", "left"], "alternative_to": 1},
    ]
    page.reload()
    expect(page.get_by_label("Object 2 maximum count")).to_have_value("5")
    expect(page.locator(".predicate")).to_have_text(["or"])


def test_rejected_edit_can_be_corrected(page):
    open_editor(page, build_graph_url([{"name": "cat", "min_count": 2}]))
    count_input = page.get_by_label("Object 1 count")
    count_input.fill("2000000")
    count_input.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("is 2000000. Expected an integer")
    count_input.fill("3")
    count_input.press("Enter")
    expect_graph(page, "[cat: at least 3]")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_editor_controls_stay_in_position(page):
    open_editor(page, build_graph_url(["dog", "sofa", "cat", "bird"], [(0, "on", 1)]))
    buttons = page.locator("#editor button")
    initial_rectangles = get_rectangles(buttons)
    page.get_by_label("Object 1 attributes").fill("small, brown, very fluffy, sleeping")
    page.get_by_label("Reverse relationship 1").hover()
    # The press commits the text, and the diagram changes before the release.
    page.mouse.down()
    expect(page.locator(".node").first).to_contain_text("sleeping")
    assert get_rectangles(buttons) == initial_rectangles
    page.mouse.up()
    expect(page.locator("#diagram svg")).to_have_accessible_name(re.compile(r"^\[sofa\] on \[dog"))
    page.get_by_label("Remove object 3").dblclick()
    assert [entry["name"] for entry in read_url_graph(page)["objects"]] == ["dog", "sofa", "bird"]


def test_diagram_click_selects_row_after_duplicate(page):
    open_editor(page, build_graph_url(["dog", "sofa"], [(0, "next to", 1)]))
    for _ in range(2):
        page.get_by_role("button", name="Add relationship").click()
    page.keyboard.type("under\n")
    expect(page.locator(".predicate")).to_have_text(["next to", "under"])
    page.locator(".predicate").last.click()
    expect(page.locator("#relationships input:focus")).to_have_value("under")


# Layout


def test_narrow_editor_shows_every_label_in_full(page):
    page.set_viewport_size(NARROW_VIEWPORT)
    open_editor(page, "?q=two motorcycles parked next to a traffic light")
    expect(page.get_by_label("Relationship 2 predicate")).to_have_value("parked next to")
    clipped_labels = page.locator("#editor li :is(input, select):visible").evaluate_all(
        """controls => controls.flatMap(control => {
          const [style, context] = [getComputedStyle(control), new OffscreenCanvas(1, 1).getContext("2d")];
          const text = control.selectedOptions?.[0].text ?? control.value;
          context.font = `${style.fontSize} ${style.fontFamily}`;
          const padding = parseFloat(style.paddingLeft) + parseFloat(style.paddingRight);
          return context.measureText(text).width + padding > control.clientWidth ? [text] : [];
        })"""
    )
    assert clipped_labels == []
    page.set_viewport_size({"width": 320, "height": 640})
    page.get_by_role("button", name="Filters").click()
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    page.locator("#grid a").first.click()
    assert page.locator("#detail").evaluate("dialog => dialog.scrollWidth") == 320


def test_five_object_diagram_is_legible_without_overlaps(page):
    page.set_viewport_size(NARROW_VIEWPORT)
    for triplets in (
        [
            (0, "parked next to", 1),
            (0, "in front of", 2),
            (0, "standing behind", 3),
            (0, "to the left of", 4),
        ],
        [
            (0, "next to", 1),
            (1, "behind", 2),
            (2, "wearing", 3),
            (0, "near", 3),
            (0, "on", 4),
            (3, "under", 4),
        ],
        [(0, "on", 1), (1, "under", 0), (0, "near", 1), (2, "wearing", 3)],
        [(subject, "in front of", target) for subject in range(3) for target in (3, 4)],
    ):
        page.goto(build_graph_url(FIVE_NAMES, triplets) + "&top=1")
        expect(page.locator(".edge")).to_have_count(len(triplets))
        svg = page.locator("#diagram svg")
        assert svg.bounding_box()["width"] >= 0.9 * float(svg.get_attribute("width"))
        rectangles = get_rectangles(page.locator("#diagram rect"))
        assert all(0 <= rectangle["left"] < rectangle["right"] <= 390 for rectangle in rectangles)
        assert not any(compute_overlap(*pair) for pair in combinations(rectangles, 2))

        # One point per pixel of each edge's length, in viewport coordinates.
        edges = page.locator(".edge").evaluate_all(
            """paths => paths.map(path => Array.from({ length: path.getTotalLength() }, (_, length) => {
              const { x, y } = path.getPointAtLength(length).matrixTransform(path.getScreenCTM());
              return [x, y];
            }))"""
        )
        x, y = np.concatenate(edges).T
        for box in rectangles:
            assert not (
                (box["left"] < x) & (x < box["right"]) & (box["top"] + 1 < y) & (y < box["bottom"] - 1)
            ).any()
        for first, second in combinations(map(np.array, edges), 2):
            # Two edges that cross are this close for a few pixels, and two that merge for many.
            assert (np.linalg.norm(first[:, None] - second, axis=2).min(axis=1) < 2).sum() < 20


def test_box_labels_hide_neither_boxes_nor_each_other(page):
    page.set_viewport_size(NARROW_VIEWPORT)
    page.goto("?q=sofa on a dog")
    tile = page.locator("#grid li").first
    expect(tile.locator(".box-label:visible")).to_have_count(2)
    labels, boxes = get_rectangles(tile.locator(".box-label")), get_rectangles(tile.locator(".box"))
    assert compute_overlap(*labels) == 0
    for box in boxes:
        assert sum(compute_overlap(label, box) for label in labels) < 0.1 * box["width"] * box["height"]
