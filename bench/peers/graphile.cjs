// Drain no-op jobs, and print the time from the first handler's start to the last one's return.
const { Logger, makeWorkerUtils, run } = require("graphile-worker");

const connectionString = process.argv[2];
const { jobs, concurrency, tuning } = JSON.parse(process.argv[3]);
const logger = new Logger(() => () => {});

async function main() {
  const utils = await makeWorkerUtils({ connectionString, logger });
  await utils.migrate();
  await utils.withPgClient(async (client) => {
    await client.query(
      `select count(*) from graphile_worker.add_jobs(array(
         select json_populate_record(null::graphile_worker.job_spec, json_build_object(
           'identifier', 'bench',
           'payload', json_build_object(
             'n', n, 'to', 'user' || n || '@example.com', 'group', 0, 'at', extract(epoch from now())
           )
         ))
         from generate_series(1, $1::int) as n
       ))`,
      [jobs],
    );
    await client.query("analyze");
  });

  const seen = new Set();
  let start;
  let handled = 0;
  function bench(payload) {
    start ??= performance.now();
    seen.add(payload.n);
    if (++handled === jobs) {
      const seconds = (performance.now() - start) / 1000;
      console.log(JSON.stringify({ seconds, distinct: seen.size }));
      process.exit(0);
    }
  }

  const batching = { localQueue: { size: tuning }, completeJobBatchDelay: 0, failJobBatchDelay: 0 };
  const worker = {
    connectionString,
    concurrentJobs: concurrency,
    maxPoolSize: Math.min(concurrency + 1, 25),
    ...(tuning ? batching : {}),
  };
  const runner = await run({ logger, taskList: { bench }, preset: { worker } });
  await runner.promise;
}

main();
