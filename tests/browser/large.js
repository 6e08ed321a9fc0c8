// The dashboard of 200 workloads, half of them in the namespace `big`. Only the calls to big/deploy/cart-45 fail.

import assert from 'node:assert/strict';

import {faultsOfMap, open, screenshot} from './browser.js';

const {browser, page, seen} = await open(process.argv[2], {viewport: {width: 1400, height: 900}});
const boxes = () => page.locator('.node').evaluateAll((nodes) => nodes.map((node) => node.dataset.key));
async function isReadable(name) {
  await screenshot(page, name);
  assert.deepEqual(await faultsOfMap(page), [], name);
  assert.ok((await boxes()).length <= 24, name);
}

// It starts with a box for each namespace.
await page.locator('.node[data-key="big/"]').waitFor();
assert.equal((await boxes()).length, 11);
await isReadable('namespaces');

// A namespace that is too large for the map shows its failing workloads, and says what it leaves out.
await page.locator('.node[data-key="big/"]').click();
assert.ok((await boxes()).includes('big/deploy/cart-45'));
assert.match(await page.locator('#note').textContent(), /\d+ more boxes/);
await isReadable('large-namespace');

// A small one is shown whole.
await page.locator('#namespace').selectOption('team-3');
assert.equal((await boxes()).filter((box) => box.startsWith('team-3/deploy/')).length, 10);
await isReadable('small-namespace');

await page.locator('#namespace').selectOption('');
await page.locator('#failing').check();
assert.deepEqual((await boxes()).sort(), ['big/deploy/cart-45', 'big/deploy/inventory-reservation-worker-40']);
await page.locator('#failing').uncheck();
await page.locator('#search').fill('auth-197');
assert.deepEqual((await boxes()).sort(), ['team-9/deploy/auth-197', 'team-9/deploy/cart-195']);

assert.deepEqual(seen.errors, []);
await browser.close();
