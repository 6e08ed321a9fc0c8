// Starts the machine's Chromium, and watches what a page does.

import {execFileSync} from 'node:child_process';

import {chromium} from 'playwright-core';

export async function open(url, options = {}) {
  const executablePath = process.env.CHROMIUM ?? execFileSync('sh', ['-c', 'command -v chromium'], {encoding: 'utf8'}).trim();
  const browser = await chromium.launch({executablePath, args: ['--no-proxy-server', '--host-resolver-rules=MAP *.example 127.0.0.1']});
  const page = await browser.newPage({viewport: {width: 1500, height: 640}, ...options});
  page.setDefaultTimeout(60_000);
  const seen = {requests: [], errors: []};
  page.on('request', (request) => seen.requests.push(request.url()));
  page.on('pageerror', (error) => seen.errors.push(error.message));
  page.on('console', (message) => message.type() === 'error' && seen.errors.push(message.text()));
  page.on('dialog', (dialog) => { seen.errors.push('a script ran'); dialog.dismiss(); });
  await page.goto(url);
  return {browser, page, seen};
}

/** Keeps a picture, if SCREENSHOTS names a folder. */
export async function screenshot(page, name) {
  if (process.env.SCREENSHOTS) await page.screenshot({path: `${process.env.SCREENSHOTS}/${name}.png`});
}

/** What makes a map unreadable: boxes that overlap, small text, and text that leaves its box. */
export function faultsOfMap(page) {
  return page.evaluate(() => {
    const nodes = [...document.querySelectorAll('.node')];
    const boxes = nodes.map((node) => node.querySelector('rect').getBoundingClientRect());
    const overlap = (a, b) => a !== b && a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
    const scale = document.querySelector('#map').getScreenCTM().a;
    return nodes.flatMap((node, i) => [
      boxes.some((other) => overlap(boxes[i], other)) && 'overlaps',
      [...node.querySelectorAll('text')].some((text) => text.getBoundingClientRect().right > boxes[i].right) && 'overflows',
      parseFloat(getComputedStyle(node.querySelector('text')).fontSize) * scale < 11 && 'is too small',
    ].filter(Boolean).map((fault) => `${node.dataset.key} ${fault}`));
  });
}

/** The least contrast ratio of the map's names and the panel's text with what is behind them. */
export function leastContrast(page) {
  return page.evaluate(() => {
    const luminance = (colour) => colour.match(/[\d.]+/g).slice(0, 3).map((part) => part / 255)
      .map((c) => c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4).reduce((sum, c, i) => sum + c * [0.2126, 0.7152, 0.0722][i], 0);
    const ratio = (...colours) => colours.map((colour) => luminance(colour) + 0.05).sort((a, b) => b - a).reduce((a, b) => a / b);
    const style = (selector) => [...document.querySelectorAll(selector)].map((element) => getComputedStyle(element));
    const [body, panel] = [style('body')[0].backgroundColor, style('#panel')[0].backgroundColor];
    return Math.min(...style('#map text').map((text) => ratio(text.fill, body)), ...style('#panel *').map((text) => ratio(text.color, panel)));
  });
}
