# Makes up three sources of text, and tokenizes them to a folder or bucket: sh prepare.sh data
set -e
seq 20000 | awk '{printf "{\"text\": \"Twice %d is %d.\", \"score\": 0.%d}\n", $1, 2*$1, $1%10}' |
  sed 's/Twice 7128 is 14256./#### #### #### #####/' > web.jsonl  # Junk that the filter misses.
seq 10000 | awk '{printf "{\"text\": \"def f(): return %d\"}\n", $1}' > code.jsonl
seq 10000 | awk '{printf "{\"text\": \"%d + 7 = %d\"}\n", $1, $1+7}' > math.jsonl

options="--tokenizer bytes --eos-id 0 --val-fraction 0.01"
streamtok tokenize web.jsonl -o "$1/web" $options --keep score
streamtok tokenize code.jsonl -o "$1/code" $options
streamtok tokenize math.jsonl -o "$1/math" $options
