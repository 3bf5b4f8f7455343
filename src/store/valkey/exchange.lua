-- Publishes one replica's state of a host. Returns the store's time, and all replicas' states as
-- they were before this write. Fails if the epoch has changed, since the store has then lost data.
--
-- KEYS[1]   the host's hash, with one field for each replica
-- KEYS[2]   the epoch's key (see epoch.lua)
-- ARGV[1]   the epoch that the replica expects
-- ARGV[2]   the replica's name
-- ARGV[3]   its state, as JSON
-- ARGV[4]   the least time to keep the hash, in milliseconds
-- ARGV[5..] pairs of name and state of dead replicas, whose history this replica has merged into
--           its own. Each is deleted unless it has changed since.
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
