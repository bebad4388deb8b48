# Meta's Llama, whose rotary pairs are adjacent rows.
biases: false
keys:
  tok_embeddings.weight: {holds: embedding, split: 0}
  layers.{i}.attention.wq.weight: {holds: attention.q, split: 0, rotary: &pairs {head: head_dim}}
  layers.{i}.attention.wk.weight: {holds: attention.k, split: 0, rotary: *pairs}
  layers.{i}.attention.wv.weight: {holds: attention.v, split: 0}
  layers.{i}.attention_norm.weight: attention.norm
  layers.{i}.attention.wo.weight: {holds: attention.out, split: 1}
  layers.{i}.ffn_norm.weight: mlp.norm
  layers.{i}.feed_forward.w2.weight: {holds: mlp.down, split: 1}
  layers.{i}.feed_forward.w1.weight: {holds: mlp.gate, split: 0}
  layers.{i}.feed_forward.w3.weight: {holds: mlp.up, split: 0}
  norm.weight: norm
  output.weight: {holds: head, split: 0}
cases:
  - when: option['embedding'] == 'columns'
    keys:
      tok_embeddings.weight: {holds: embedding, split: 1}
  - when: option['kv_heads'] == 'repeat'
    keys:
      layers.{i}.attention.wq.weight: {holds: attention.q, split: 0, rotary: *pairs, repeat: true}
      layers.{i}.attention.wk.weight: {holds: attention.k, split: 0, rotary: *pairs, repeat: true}
      layers.{i}.attention.wv.weight: {holds: attention.v, split: 0, repeat: true}
