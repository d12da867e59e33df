-- Applies one step to each key, in order, and answers with one letter for each.
-- A key holds its claimant's name while a handler runs, and "1" once that has succeeded.
local steps, holder, lease, ttl = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local call, answers = redis.call, {}
for index, key in ipairs(KEYS) do
  local step, answer = steps:sub(index, index), 'y'
  if step == 'd' then -- done
    call('SET', key, '1', 'PX', ttl)
  elseif step == 'r' then -- release
    if call('GET', key) == holder then call('DEL', key) end
  elseif not call('SET', key, holder, 'NX', 'PX', lease) then -- claim, or renew a claim
    local value = call('GET', key)
    if value == holder then
      call('PEXPIRE', key, lease)
    else
      answer = value == '1' and 'd' or 'b'
    end
  end
  answers[index] = answer
end
return table.concat(answers)
