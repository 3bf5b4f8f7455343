-- Takes a lease, unless another holder has it. Returns whether it took it.
--
-- KEYS[1]  the holder's name, which expires with the lease
-- ARGV[1]  the name of the one who asks
-- ARGV[2]  how long the lease lasts, in milliseconds. With 0, its holder gives it back.
if (redis.call('GET', KEYS[1]) or ARGV[1]) ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1])
redis.call('PEXPIRE', KEYS[1], ARGV[2])
return 1
