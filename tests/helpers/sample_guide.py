"""A short Markdown guide to index and search, with code, accents and three scripts."""

GUIDE = """# Widgets

Intro text.

## Retries

A failed upload is tried again three times.

```js
# not a heading
useEffect(() => setRetryLimit(3));

done();
```

## Café settings

Call `max_pool_size` to bound the pool. The naïve default is graceful shutdown.

Setext title
------------

变量默认是不可改变的。 東京都の天気は晴れです。 서울특별시의 날씨
"""
