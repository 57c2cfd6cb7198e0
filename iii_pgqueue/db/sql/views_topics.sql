-- The public view of topics.

create or replace view iii.subscriptions as
select topic, function_id, queue, subscribed_at from iii._subscriptions where unsubscribed_at is null;

do $$
begin
    perform iii._comment('subscriptions', name, words) from (values
        ('', 'The functions that get a job for each message of a topic.'),
        ('topic', 'The topic, which those jobs have in their metadata.'),
        ('function_id', 'The subscriber.'),
        ('queue', 'The queue of its jobs.'),
        ('subscribed_at', 'When it was first stored.')
    ) c (name, words);
end $$;
