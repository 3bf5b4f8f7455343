-- Returns the time, and when the store last began empty, in microseconds. It writes, so that a
-- store that is full or read-only fails here too.
-- KEYS: the store's birth. ARGV: how long to keep it.
local now = redis.call('TIME')
local birth = redis.call('GET', KEYS[1]) or now[1] .. string.format('%06d', now[2])
redis.call('SET', KEYS[1], birth, 'PX', ARGV[1])
return {now, birth}
