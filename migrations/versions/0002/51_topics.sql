-- A subscription that was ended keeps its row, so that an old release's worker can't add it again.
create table iii._subscriptions (
    topic text collate "C" not null,
    function_id text collate "C" not null,
    queue text collate "C" not null,
    subscribed_at timestamptz not null default clock_timestamp(),
    unsubscribed_at timestamptz,
    primary key (topic, function_id)
);
