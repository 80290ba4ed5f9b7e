// Usage: node vscode_driver.cjs PLAYWRIGHT URL PROMPT. Sends one prompt in VS Code's chat, and stays until its input ends.
const [playwright, url, prompt] = process.argv.slice(2);

(async () => {
  const browser = await require(playwright).chromium.launch({ executablePath: "/usr/bin/chromium" });
  const page = await browser.newPage({ viewport: { width: 1400, height: 900 } });
  process.stdin.on("end", () => browser.close().then(() => process.exit())).resume();
  const command = async (name) => {
    await page.keyboard.press("F1");
    await page.waitForSelector(".quick-input-widget input:visible");
    await page.keyboard.type(name);
    await page.waitForTimeout(2000);
    await page.keyboard.press("Enter");
  };
  await page.goto(url);
  await page.waitForSelector(".interactive-input-part", { timeout: 90000 });
  await page.waitForTimeout(10000);
  await command("Manage Language Models"); // until then it does not know the model
  await page.waitForTimeout(10000);
  await page.keyboard.press("Escape");
  await page.locator(".interactive-input-part .monaco-editor").first().click();
  await page.keyboard.type(prompt);
  await page.keyboard.press("Enter");
  const consent = page.getByRole("button", { name: /^(Enable|Trust)$/ });
  setInterval(() => consent.click({ timeout: 500 }).catch(() => {}), 1000);
})();
