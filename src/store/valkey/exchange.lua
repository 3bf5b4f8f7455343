-- Files one replica's account of a host, and returns the time and the accounts that were there.
-- KEYS: the host's hash, the store's birth.
-- ARGV: the birth as the replica knows it, its name, its account, how long to keep the hash,
-- then the name and text of each account that it has taken over.
if redis.call('GET', KEYS[2]) ~= ARGV[1] then
  return redis.error_reply('ERR it has lost its keys')
end
local accounts = redis.call('HGETALL', KEYS[1])
redis.call('HSET', KEYS[1], ARGV[2], ARGV[3])
for i = 5, #ARGV, 2 do
  if redis.call('HGET', KEYS[1], ARGV[i]) == ARGV[i + 1] then
    redis.call('HDEL', KEYS[1], ARGV[i])
  end
end
if redis.call('PTTL', KEYS[1]) < tonumber(ARGV[4]) then
  redis.call('PEXPIRE', KEYS[1], ARGV[4])
end
return {redis.call('TIME'), accounts}
