"""Drives the dashboard through a crawl. Arguments: ADMIN PROXY SITE_PORT CHROMIUM FLAG"""

import base64
import shutil
import socket
import sys

from playwright.sync_api import expect, sync_playwright

admin, proxy, port, chromium, offline = sys.argv[1:]
MARKUP = "<img/src=x/onerror=alert(1)>"
expect.set_options(timeout=60_000)


def fetch(host, path):
    login = base64.b64encode(b"<b>a</b>:<b>a</b>-token").decode()
    with socket.create_connection(proxy.split(":"), timeout=60) as connection:
        connection.sendall(
            f"GET http://{host}:{port}{path} HTTP/1.0\r\n"
            f"Proxy-Authorization: Basic {login}\r\n\r\n".encode()
        )
        return int(connection.makefile().read().split()[1])


def sign_in(page):
    page.goto(f"http://{admin}/")
    expect(page.locator("#token")).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_contain_text("not the admin token")
    page.keyboard.type("secret\n")
    expect(page.locator("#how-to")).to_contain_text(f"NAME:TOKEN@{proxy}")


def follow_crawl(page):
    assert fetch("shop.test", "/") == fetch("other.test", "/") == 200
    assert fetch("shop.test", "/cart") == fetch("shop.test", "/cart?a=b") == 403
    assert fetch("shop.test", "/" + MARKUP.replace("<", "%3C").replace(">", "%3E")) == 403
    assert fetch("shop.test", "/cart/'\"&lt;b&gt;") == 403
    assert fetch("shop.test", "/closed") == 429

    rows = page.locator("#hosts tbody tr")
    expect(rows.first).to_contain_text("site sent 429")
    expect(rows.last).to_contain_text("50ms Crawl-delay")
    expect(page.locator("#welcome")).to_be_hidden()
    expect(page.locator("#refusals")).to_contain_text(f"Disallow: /{MARKUP}")
    expect(page.locator("#refusals")).to_contain_text("/cart/'\"&lt;b&gt;")
    expect(page.locator("#clients td")).to_have_text(["<b>a</b>", "3", "0", "0", "4", "0"])
    for bars in ["#requests-chart rect.refused", "#wait-chart rect"]:
        expect(page.locator(bars).first).to_be_attached()

    page.get_by_role("button", name="Host", exact=True).press("Enter")
    expect(rows.first).to_contain_text("other.test")
    page.get_by_label("Search hosts").fill("SHOP")
    expect(rows).to_have_count(1)


def overrule(page):
    page.get_by_label("Resume shop.test").press("Enter")
    expect(page.get_by_label("Pause 1h shop.test")).to_be_focused()
    assert fetch("shop.test", "/after-resume") == 200

    page.get_by_role("link", name="shop.test", exact=True).press("Enter")
    expect(page.locator(".lines .binds")).to_have_text(["Crawl-delay: 0.05"])
    expect(page.locator(".lines .refusing")).to_have_text(
        ["Disallow: /cartrefused 3", f"Disallow: /{MARKUP}refused 1"]
    )
    expect(page.locator(".lines")).to_contain_text("</li><script>alert(2)</script>")
    page.locator("#pause-for").fill("soon")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("for how long")
    page.locator("#pause-for").fill("2h")
    page.keyboard.press("Enter")
    expect(page.locator("#host-totals")).to_contain_text("by an operator")

    page.get_by_label("May I fetch").fill(f"http://shop.test:{port}/{MARKUP}")
    page.keyboard.press("Enter")
    expect(page.locator("#verdict")).to_contain_text(f"Forbidden Line 4 says Disallow: /{MARKUP}")


def switch_theme(page):
    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    page.emulate_media(color_scheme="dark")
    assert background() != light
    page.get_by_role("button", name="Light / dark").click()
    assert background() == light


with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which(chromium), args=[offline])
    page = browser.new_page()
    page.set_default_timeout(60_000)
    mishaps = []
    requests = []
    page.on("dialog", lambda dialog: mishaps.append(dialog.message))
    page.on("pageerror", mishaps.append)
    page.on("console", lambda line: "status of 40" in line.text or mishaps.append(line.text))
    page.on("request", lambda request: requests.append(request.url))
    for step in [sign_in, follow_crawl, overrule, switch_theme]:
        step(page)
    assert page.locator("main :is(img, b, script)").count() == 0
    assert not mishaps, mishaps
    assert all(url.startswith(f"http://{admin}/") for url in requests), requests
    browser.close()
