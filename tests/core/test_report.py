"""The page, in a real browser."""

from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tests.support.commands import job, run
from tests.support.world import STATED, export, trained, write_folder

AWKWARD = ['<img src=x onerror="alert(1)">', "$a^$b_{", "=1+1", "猫と犬", "🐈 & <b>", "_hidden<!--"]


@contextmanager
def opened(browser, report, width=1200):
    page, complaints, requests = browser.new_page(viewport={"width": width, "height": 800}), [], []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda complaint: complaints.append(complaint))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(address := (report.folder / "report.html").absolute().as_uri())
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert not complaints and requests == [address]
    page.close()


def column(page, place):
    return page.locator(f"table.classes tbody tr:visible td:nth-child({place})").all_inner_texts()


def test_the_page_is_drawn_offline_and_its_table_sorts(browser, world):
    report = run(world.model, data=world.val, probes=None, probe_samples=60, **STATED)
    with opened(browser, report) as page:
        assert f"{1 - world.truth['error']:.1%}" in page.locator("h1").inner_text()
        assert page.locator("h2", has_text="What to do").bounding_box()["y"] < 600
        charts = page.locator("figure.chart svg").all()
        assert len(charts) == 8 and all(
            chart.bounding_box()["height"] > 150 and chart.locator("use").count() for chart in charts
        )
        assert (
            page.evaluate("[...document.images].filter(image => image.naturalWidth).length")
            == page.locator("img").count()
            > 20
        )
        by_ncmi = [c["name"] for c in sorted(report.scores["classes"], key=lambda c: c["ncmi"])]
        for expected in (by_ncmi, by_ncmi[::-1]):
            page.locator("table.classes th", has_text="NCMI").click()
            assert column(page, 1) == expected
    with opened(browser, report, width=360) as page:
        assert page.locator("figure.chart svg").first.bounding_box()["width"] > 300


def test_users_text_stays_text_in_the_page_its_charts_and_the_csv(browser, world):
    write_folder(Path("val"), world.images, world.labels, AWKWARD)
    model = export(trained(), "@<i>$m$.onnx", metadata={"classes": str(AWKWARD)})
    report = run(model, world.model, data="val", probes=None, probe_samples=60, **STATED)
    with opened(browser, report) as page:
        assert sorted(column(page, 1)) == sorted(AWKWARD)
        tips, texts = (page.locator(f"svg {tag}").all_text_contents() for tag in ("title", "text"))
        assert all(any(tip.startswith(f"{name}: ") for tip in tips) for name in AWKWARD)
        assert "@<i>$m$" in texts and page.locator("b, img[src=x]").count() == 0
    assert {row["label"] for row in report.rows} == {"'=1+1", *AWKWARD} - {"=1+1"}
    assert not any(cell.startswith(("=", "@", "+", "-")) for row in report.rows for cell in row.values())


def test_a_thousand_classes_on_a_phone_and_in_print(browser):
    random, labels = np.random.default_rng(0), np.arange(3000) % 1000
    np.savez("val.npz", images=random.integers(256, size=(3000, 4, 4, 3), dtype=np.uint8), labels=labels)
    np.savez(
        "saved.npz",
        files=np.arange(3000).astype(str),
        logits=random.normal(size=(3000, 1000)) + 5 * np.eye(1000)[labels],
    )
    report = run("saved.npz", data="val.npz")
    with opened(browser, report, width=360) as page:
        assert page.evaluate("document.documentElement.scrollHeight") < 9000
        page.get_by_placeholder("Find a class").fill("999")
        assert column(page, 1) == ["999"]
        page.get_by_placeholder("Find a class").fill("")
        assert 2 <= page.pdf().count(b"/Type /Page\n") <= 8


def test_the_slider_steps_the_triangle_through_training(browser, world):
    report = job("finetune", world.model, data=world.root, epochs=4, **STATED)
    with opened(browser, report) as page:

        def shown():
            return set(
                page.evaluate(
                    "[...document.querySelectorAll('[data-frame]')].filter(g => getComputedStyle(g).display "
                    "!= 'none').map(g => g.dataset.frame)"
                )
            )

        assert shown() == {"4"}
        page.locator(".triangle input").fill("1")
        assert shown() == {"1"} and page.locator(".triangle output").inner_text() == "1"
        assert page.locator("figcaption", has_text="by epoch").count() == 4


def clipped(page):
    return page.evaluate(
        "[...document.querySelectorAll('.scroll')].filter(box => box.scrollWidth > box.clientWidth + 1).length"
    )


def overlapping_labels(page):
    return page.evaluate("""[...document.querySelectorAll('figure.chart svg')].flatMap(svg => {
        const boxes = [...svg.querySelectorAll('text')].map(text => [text.textContent, text.getBoundingClientRect()]);
        const overlap = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
            && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 0.3 * Math.min(a.height, b.height);
        return boxes.filter(([, a], i) => boxes.slice(0, i).some(([, b]) => overlap(a, b))).map(([text]) => text);
    })""")


def test_choosing_a_class_or_a_confusion_shows_its_images(browser, world):
    write_folder(Path("val"), world.images, world.labels, AWKWARD)
    report = run(export(trained(), "model.onnx", metadata={"classes": str(AWKWARD)}), data="val", **STATED)
    confusion = report.scores["confusions"][0]
    with opened(browser, report) as page:
        headings = page.locator("h2").all_inner_texts()
        assert headings == ["What to do", "Classes and mistakes", "What NCMI predicts", "All measures", "Method"]
        assert all(page.locator(link.get_attribute("href")).count() for link in page.locator("nav a").all())
        for name in AWKWARD[:2]:
            page.locator("table.classes").get_by_role("button", name=name, exact=True).click()
            assert set(page.locator(".chosen figure span:first-child").all_inner_texts()) == {f"label: {name}"}
        page.locator("table.confusions tbody button").first.press("Enter")
        shown = page.locator(".chosen").last.locator("figure span:nth-child(2)").all_inner_texts()
        assert len(shown) == confusion["count"] and all(confusion["predicted"] in text for text in shown)
        assert page.locator(".chosen img").first.evaluate("image => image.naturalWidth") == 8


def test_several_models_get_one_ranked_table_and_a_recommendation(browser, world):
    small = job("compress", world.model, data=world.root, max_drop=5, output="small.onnx", **STATED).json["output"]
    models = [export(trained(steps=steps), f"checkpoint-after-{steps}-steps.onnx") for steps in (4, 8, 12, 20)]
    flags = {"data": world.val, "max_drop": 3, "probes": "corruptions", "probe_samples": 30, "status": 3}
    report = run(world.model, *models, small, **flags, **STATED)
    with opened(browser, report, width=1280) as page:
        tags = [row.locator(".tag").first.inner_text() for row in page.locator("table.models tbody tr").all()]
        assert sorted(tags[:2]) == ["baseline", "pass"] and tags[-3:] == ["fail"] * 3
        assert (
            "small" in page.locator("tr.recommended").inner_text()
            and "Take small" in page.locator(".verdict").inner_text()
        )
        assert (
            not page.get_by_text("Gate failed").count() and "The drop in top-1" in page.locator(".reasons").inner_text()
        )
        page.locator("table.models tbody tr").last.locator("a").click()
        assert page.locator("details.model[open] summary").inner_text() == "checkpoint-after-4-steps"
        assert not clipped(page) and not overlapping_labels(page)
    with opened(browser, report, width=360) as page:
        box = page.locator("table.models th", has_text="Latency").bounding_box()
        assert box["x"] + box["width"] <= 360


def test_a_thousand_classes_of_photos_stay_under_eight_megabytes():
    random, labels = np.random.default_rng(0), np.arange(3000) % 1000
    np.savez("val.npz", images=random.integers(256, size=(3000, 64, 64, 3), dtype=np.uint8), labels=labels)
    logits = random.normal(size=(3000, 1000)) + 4 * np.eye(1000)[labels]
    np.savez("saved.npz", files=np.arange(3000).astype(str), logits=logits)
    report = run("saved.npz", data="val.npz")
    assert len(report.page.encode()) < 8e6 and len({each["label"] for each in report.scores["examples"]}) == 1000
