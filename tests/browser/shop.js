// The dashboard of `rhumb demo --dashboard`, whose address is the argument.

import assert from 'node:assert/strict';

import {faultsOfMap, leastContrast, open, screenshot} from './browser.js';

const url = process.argv[2];
const {browser, page, seen} = await open(url, {deviceScaleFactor: process.env.SCREENSHOTS ? 1.5 : 1});
const link = (from, to) => page.locator(`.link[data-from="${from}"][data-to="${to}"]`);
const panel = page.locator('#panel');
const focused = () => page.evaluate(() => document.activeElement.getAttribute('data-key'));
const shows = (text) => panel.getByText(text).first().waitFor();

// Each kind of edge looks like what it is.
for (const [from, to, kind] of [
  ['ingress/deploy/traefik', 'shop/deploy/front', '.failing:not(.plaintext)'],
  ['shop/deploy/front', 'shop/deploy/api', ':not(.failing, .plaintext)'],
  ['legacy/deploy/billing', 'shop/deploy/api', '.plaintext'],
  ['shop/deploy/api', 'shop/sts/db', '.plaintext'],
  ['shop/deploy/api', 'bar.onprem', '.contested'],
  ['shop/cronjob/report', 'mail.example.com', ':not(.contested)'],
  ['10.1.0.2', 'ingress/deploy/traefik', '.plaintext'],
]) await link(from, to).locator(`.line${kind}`).waitFor({state: 'attached'});
assert.match(await page.locator('.label.failing').textContent(), /^[\d.]+\/s$/);
assert.deepEqual(await faultsOfMap(page), []);

// A click on the failing edge names the route and the pod.
const middle = await link('ingress/deploy/traefik', 'shop/deploy/front').locator('.reach').evaluate((path) => {
  const {x, y} = path.getPointAtLength(path.getTotalLength() / 2).matrixTransform(path.getScreenCTM());
  return {x, y};
});
await page.mouse.click(middle.x, middle.y);
await shows(/failed: GET \/checkout, shop\/front-5568c4b894-vlrkh, 503/);
await shows(/ENDPOINT +10\.224\.81\.\d+:8000/);
assert.equal(await panel.getByRole('table', {name: 'Endpoints'}).getByRole('row').count(), 3);
assert.match(await panel.getByRole('table', {name: 'Routes'}).textContent(), /GET \/products\/\*/);
assert.doesNotMatch(await page.content(), /4111/);

// Both themes can be read, and the button overrides the system's.
const backgrounds = new Set();
for (const colorScheme of ['dark', 'light']) {
  await page.emulateMedia({colorScheme});
  assert.ok(await leastContrast(page) >= 4.5, colorScheme);
  backgrounds.add(await page.evaluate(() => getComputedStyle(document.body).backgroundColor));
  await screenshot(page, colorScheme);
}
await page.getByRole('button', {name: 'Light or dark'}).click();
assert.equal(backgrounds.size, 2);
assert.equal(await page.evaluate(() => getComputedStyle(document.body).backgroundColor), [...backgrounds][0]);

// By keyboard alone, from the header to the explanation of the contested address. The focus outlasts a redraw.
await page.keyboard.press('Escape');
await page.keyboard.press('/');
await page.keyboard.type('bar.on');
assert.equal(await page.locator('.node').count(), 2);
while (await focused() === null) await page.keyboard.press('Tab');
assert.equal(await focused(), 'shop/deploy/api');
await page.keyboard.press('ArrowRight');
for (const poll of [1, 2]) assert.ok((await page.waitForResponse(/api\/edges/)).ok(), `poll ${poll}`);
assert.equal(await focused(), 'bar.onprem');
for (const key of ['Enter', 'Tab', 'Tab', 'Enter']) await page.keyboard.press(key);
await shows(/EXTERNAL +10\.0\.121\.215:80[^]*shadows +default\/foo/);
await screenshot(page, 'contested');
for (const key of ['Escape', 'Escape']) await page.keyboard.press(key);
assert.equal(await focused(), 'bar.onprem');

assert.deepEqual(seen.errors, []);
assert.deepEqual(seen.requests.filter((request) => !request.startsWith(url)), []);

// Names stay text, whatever an agent says.
const markup = '<img src=x onerror=alert(1)>"]';
await page.route(/api\/(edges|calls)/, async (route) => {
  const body = (await (await route.fetch()).text()).replaceAll(/bar\.onprem|GET \/checkout/g, JSON.stringify(markup).slice(1, -1));
  await route.fulfill({body, contentType: 'application/json'});
});
await page.keyboard.press('Escape');
await panel.getByRole('button', {name: markup, exact: true}).click();
await panel.getByRole('heading', {name: markup}).waitFor();
assert.equal(await page.locator('img').count(), 0);
assert.deepEqual(seen.errors, []);
await page.unrouteAll({behavior: 'ignoreErrors'});

// Another site's name for this machine is refused, and so is a request from that site's page.
assert.equal((await page.goto(url.replace('127.0.0.1', 'rebound.example'))).status(), 403);
await page.route('http://other.example/', (route) => route.fulfill({body: '<p>other', contentType: 'text/html'}));
await page.goto('http://other.example/');
assert.equal(await page.evaluate((api) => fetch(api).then(() => 'read', () => 'refused'), `${url}api/edges`), 'refused');
await browser.close();
